from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from shiftguard.cli import options


def compare(
    model: options.Model,
    held_out: options.HeldOut,
    unknown: Annotated[list[Path], Option(help="Inputs that should be flagged. May be repeated.")],
    known: Annotated[
        Path | None, Option(help="Normal inputs to measure on. By default, a quarter of HELD_OUT.")
    ] = None,
    train: options.Train = None,
    outliers: options.Outliers = None,
    detector: Annotated[
        list[str] | None, Option(help="Only these detectors. May be repeated.")
    ] = None,
    extra_passes: Annotated[
        bool, Option("--extra-passes", help="Add the detectors that run the model again.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="All figures: .csv, .json, .jsonl or .parquet.")
    ] = None,
    report: Annotated[Path | None, Option(help="A page of charts to write: FILE.html.")] = None,
    encoder: options.Encoder = None,
    false_alarms: options.FalseAlarms = 0.05,
    certainty: options.Certainty = 0.9,
    head: options.HeadPath = None,
    classes: options.Classes = None,
    prompts: options.Prompts = None,
    negatives: options.Negatives = None,
    task: options.Task = None,
    prefix: options.Prefix = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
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
    """Rank the detectors on your own known and unknown data."""
    from shiftguard.cli import display
    from shiftguard.cli.writers import page_writer, table_writer
    from shiftguard.core import progress
    from shiftguard.evaluation.compare import comparison
    from shiftguard.report import comparison_page

    options.require_apart(output, [held_out, known, train, outliers, *unknown])
    read = options.Reader.of(locals())
    distinct = len({path.stem for path in unknown}) == len(unknown)
    with (
        table_writer(output) if output else nullcontext() as write,
        page_writer(report) as write_page,
        progress.showing(),
    ):
        result = comparison.compare(
            **options.model_arguments(model),
            held_out=read(held_out),
            unknown={x.stem if distinct else str(x): read.inputs(x) for x in unknown},
            known=read.inputs(known),
            train=read(train),
            outliers=read.inputs(outliers),
            detectors=detector or None,
            extra_passes=extra_passes,
            encoder=options.encoder_argument(encoder),
            false_alarms=false_alarms,
            certainty=certainty,
            head=head,
            classes=options.class_names(classes),
            prompts=prompts or None,
            negatives=options.class_names(negatives, "--negatives"),
            task=task,
            prefix=prefix,
            device=device,
            batch_size=batch_size,
        )
        if write_page:
            write_page(comparison_page(result))
        if write:
            records = result.records()
            write({name: [record[name] for record in records] for name in records[0]})
    display.say(result.answer(), "bold")
    display.table(*result.table())
    caught = "Caught: unknown inputs flagged, with a 95% interval"
    display.say(f"{caught}, while promising {result.promise}.", "dim")
    display.facts((f"Not run: {name}", reason) for name, reason in result.refused.items())
    for path in filter(None, (output, report)):
        display.say(f"Wrote {path}")
