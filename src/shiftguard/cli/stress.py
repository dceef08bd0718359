import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shiftguard.cli import options
from shiftguard.errors import require

if TYPE_CHECKING:
    from shiftguard.evaluation.stress.outcomes import StressResult

Names = list[str] | None


def stress(
    model: options.Model,
    data: Annotated[Path, Argument(help="Labelled, normal data the model was not trained on.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The figures: .json, .csv, .jsonl or .parquet.")
    ] = None,
    report: Annotated[Path | None, Option(help="A page of charts to write: FILE.html.")] = None,
    adapters: Annotated[
        Names, Option("--adapters", "--adapter", help="Names, separated by commas, or 'all'.")
    ] = None,
    shifts: Annotated[
        Names, Option("--shifts", "--shift", help="Such as fog,contrast:5 or typos; or 'all'.")
    ] = None,
    shifted: Annotated[
        list[Path] | None, Option(help="Labelled, shifted data of your own. May be repeated.")
    ] = None,
    streams: Annotated[
        Names,
        Option(
            "--streams",
            "--stream",
            help="Of single, continual, mixed, class-sorted, one-class, batch-of-one and "
            "open-set; or 'all'.",
        ),
    ] = None,
    severity: Annotated[int, Option(min=1, max=5, help="Of the generated shifts.")] = 3,
    rows: Annotated[int, Option(min=1, help="How many to draw for each shift.")] = 256,
    held_out: Annotated[
        Path | None, Option(help="Normal data to fit the adapters, or a probe, on.")
    ] = None,
    unknown: Annotated[
        Path | None, Option(help="Inputs of other classes, for the open-set stream.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Of the sample, the shifts and the order.")] = 0,
    diagnostics: Annotated[
        bool, Option("--diagnostics", help="Add the papers' analyses of each shift to the report.")
    ] = False,
    head: options.HeadPath = None,
    classes: options.Classes = None,
    prompts: options.Prompts = None,
    task: options.Task = None,
    prefix: options.Prefix = None,
    device: options.Device = None,
    batch_size: options.BatchSize = 64,
    input_column: options.InputColumn = None,
    pair_column: options.PairColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    groups: options.UseGroups = True,
    encoding: options.Encoding = None,
    header: options.Header = True,
    skip_lines: options.SkipLines = None,
    quotes: options.Quotes = None,
    value_range: options.ValueRange = None,
) -> None:
    """Measure what shift costs a model, and which adapter wins it back."""
    from shiftguard.cli import display
    from shiftguard.cli.writers import page_writer, table_writer
    from shiftguard.core import progress
    from shiftguard.core.files import replacing
    from shiftguard.evaluation.stress import stressing
    from shiftguard.report import stress_page

    options.require_apart(output, [data, held_out, unknown, *(shifted or ())])
    read = options.Reader.of(locals())
    with ExitStack() as stack:
        write_page = stack.enter_context(page_writer(report))
        whole = write = None
        if output and output.suffix.lower() == ".json":
            whole = stack.enter_context(replacing(output))
        elif output:
            write = stack.enter_context(table_writer(output))
        with progress.showing():
            result = stressing.stress(
                **options.model_arguments(model),
                data=read(data),
                adapters=_split(adapters),
                shifts=_split(shifts),
                shifted={name: read(path) for name, path in _titles(shifted or []).items()},
                streams=_split(streams),
                severity=severity,
                rows=rows,
                held_out=read(held_out),
                unknown=read.inputs(unknown),
                batch_size=batch_size or 64,
                seed=seed,
                diagnostics=diagnostics,
                head=head,
                classes=options.class_names(classes),
                prompts=prompts or None,
                task=task,
                prefix=prefix,
                device=device,
            )
        _show(result)
        if write_page:
            write_page(stress_page(result))
        if whole:
            whole.write_text(json.dumps(result.to_dict(), indent=1) + "\n", encoding="utf-8")
        if write:
            records = result.records()
            write({name: [record[name] for record in records] for name in records[0]})
    if not streams:
        display.say("These streams are shuffled. If yours may not be, try --streams all.", "dim")
    for path in filter(None, (output, report)):
        display.say(f"Wrote {path}")


def _split(values: Names) -> Names:
    from shiftguard.calls import split_methods

    return values and [x for value in values for x in split_methods(value)]


def _titles(paths: list[Path]) -> dict[str, Path]:
    titles = {path.stem: path for path in paths}
    if len(titles) < len(paths) or titles.keys() & {"", "clean"}:
        titles = {str(path.absolute()): path for path in paths}
    require(len(titles) == len(paths), "A --shifted path is given twice. Name each once.")
    return titles


def _show(result: "StressResult") -> None:
    from shiftguard.cli import display
    from shiftguard.evaluation.stress.headline import headline

    for stream in result.streams:
        adapters = [name for name in result.adapters if result.select(name, stream)]
        rows = sorted({len(outcome.correct) for outcome in result.select(stream=stream)})
        count = f"{rows[0]:,}" if len(rows) == 1 else f"{rows[0]:,} to {rows[-1]:,}"
        display.say(f"Accuracy (%) in the {stream} stream, on {count} rows a shift", "bold")
        # Whichever list is longer runs down the page.
        cells = {
            (x.adapter, x.shift): f"{100 * x.accuracy:.1f}" for x in result.select(stream=stream)
        }
        if len(adapters) > len(result.shifts) + 2:
            lines = [[x, *(cells.get((x, y), "-") for y in result.shifts)] for x in adapters]
            display.table(["Adapter", *result.shifts], lines)
        else:
            lines = [[y, *(cells.get((x, y), "-") for x in adapters)] for y in result.shifts]
            display.table(["Shift", *adapters], lines)
        _show_means(result, stream, adapters)
    for adapter, kind, reason in result.refused:
        display.say(f"Refused {adapter}{f' in the {kind} stream' if kind else ''}: {reason}")
    display.say(headline(result), "bold")


def _show_means(result: "StressResult", stream: str, adapters: list[str]) -> None:
    from shiftguard.cli import display

    only = "clean" if result.shifts == ["clean"] else None
    measures = {
        "Mean, shifted" if not only else "Accuracy": ("accuracy", 100, ".1f"),
        "ECE": ("ece", 100, ".1f"),
        "Worst group": ("worst_group", 100, ".1f"),
        "AUROC": ("auroc", 100, ".1f"),
        "OSCR": ("oscr", 100, ".1f"),
        "ms a row": ("seconds_per_row", 1000, ".2f"),
        "Peak MB": ("peak_bytes", 1e-6, ",.1f"),
    }
    means = {
        title: [result.mean(name, stream, only, measure) for name in adapters]
        for title, (measure, _, _) in measures.items()
    }
    columns = {
        title: ["-" if x is None else format(scale * x, style) for x in means[title]]
        for title, (_, scale, style) in measures.items()
        if means[title][0] is not None
    }
    (title, accuracy), *rest = columns.items()
    gains = [str(result.gain(x, stream, only) or "-") if x != "none" else "" for x in adapters]
    columns = {"Adapter": adapters, title: accuracy, "Gain (95%)": gains, **dict(rest)}
    display.table(list(columns), zip(*columns.values(), strict=True))
