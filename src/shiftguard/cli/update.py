from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shiftguard.cli import options


def update(
    guard: options.GuardFolder,
    normal: Annotated[
        Path | None,
        Argument(help="Verdicts with a column 'review' filled in, or rows that were fine."),
    ] = None,
    outliers: Annotated[Path | None, Option(help="Rows that are confirmed as unknown.")] = None,
    output: options.NewGuard = None,
    model: options.OwnModel = None,
    encoder: options.OwnEncoder = None,
    device: options.Device = None,
    input_column: options.InputColumn = None,
    pair_column: options.PairColumn = None,
    label_column: Annotated[
        str | None, Option(help="Instead of 'review' in verdicts, or 'label' in other tables.")
    ] = None,
    labels: options.UseLabels = True,
    encoding: options.Encoding = None,
    header: options.Header = True,
    skip_lines: options.SkipLines = None,
    quotes: options.Quotes = None,
    value_range: options.ValueRange = None,
) -> None:
    """Teach a saved guard from reviewed rows."""
    read = options.Reader.of(locals())
    from shiftguard.cli import display

    with options.changing(guard, output, model, device, encoder) as loaded:
        loaded.update(read(normal), outliers=read.inputs(outliers))
        display.say(str(loaded.last_update))
