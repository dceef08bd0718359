from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shiftguard.cli import options


def calibrate(
    guard: options.GuardFolder,
    held_out: Annotated[
        Path | None,
        Argument(help="A random sample of normal data. Leave it out to change the rate."),
    ] = None,
    output: options.NewGuard = None,
    false_alarms: Annotated[
        float | None, Option(help="The share of normal inputs that may be flagged.")
    ] = None,
    certainty: Annotated[
        float | None, Option(help="The probability that this share holds.")
    ] = None,
    model: options.OwnModel = None,
    encoder: options.OwnEncoder = None,
    device: options.Device = None,
    input_column: options.InputColumn = None,
    pair_column: options.PairColumn = None,
    label_column: options.LabelColumn = None,
    labels: options.UseLabels = True,
    group_column: options.GroupColumn = None,
    groups: options.UseGroups = True,
    encoding: options.Encoding = None,
    header: options.Header = True,
    skip_lines: options.SkipLines = None,
    quotes: options.Quotes = None,
    value_range: options.ValueRange = None,
) -> None:
    """Set a saved guard's threshold again, for another rate or on new normal data."""
    read = options.Reader.of(locals())
    with options.changing(guard, output, model, device, encoder) as loaded:
        loaded.calibrate(read(held_out), false_alarms=false_alarms, certainty=certainty)
