from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from shiftguard.cli import options, sharding

DRIFT_EXIT_CODE = 3


def check(
    guard: options.GuardFolder,
    data: options.AnyData,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The verdicts: .csv, .json, .jsonl or .parquet.")
    ] = None,
    report: Annotated[
        Path | None, Option(help="A page that groups and explains the flags: FILE.html.")
    ] = None,
    logits: Annotated[bool, Option("--logits", help="Write each row's logits too.")] = False,
    heatmap: Annotated[bool, Option("--heatmap", help="Write each row's heatmap too.")] = False,
    fail_on_drift: Annotated[
        bool, Option("--fail-on-drift", help=f"Exit with {DRIFT_EXIT_CODE} on a drift alarm.")
    ] = False,
    adapter: Annotated[bool, Option(help="Whether the guard's adapter runs.")] = True,
    model: options.OwnModel = None,
    encoder: options.OwnEncoder = None,
    device: options.Device = None,
    input_column: options.InputColumn = None,
    pair_column: options.PairColumn = None,
    label_column: options.LabelColumn = None,
    labels: options.UseLabels = True,
    group_column: options.GroupColumn = None,
    encoding: options.Encoding = None,
    header: options.Header = True,
    skip_lines: options.SkipLines = None,
    quotes: options.Quotes = None,
    value_range: options.ValueRange = None,
    resume: sharding.Resume = True,
    shards: sharding.Shards = None,
) -> None:
    """Judge each input with a saved guard."""
    from shiftguard import distributed
    from shiftguard.cli import display
    from shiftguard.cli.summaries import summarise
    from shiftguard.cli.writers import page_writer, rescue_reviews, table_writer, with_column
    from shiftguard.core import progress
    from shiftguard.data import open_data
    from shiftguard.data.reviews.inputs import FILES_OF_ROWS, digest_of
    from shiftguard.data.settling import for_source
    from shiftguard.errors import require
    from shiftguard.guard.quick_start import leave_briefs, load_quickly
    from shiftguard.guard.review.advice import Invocation
    from shiftguard.guard.review.findings import Findings
    from shiftguard.guard.review.tally import Tally
    from shiftguard.guard.verdict import NO_HEATMAP
    from shiftguard.report import CheckReport

    options.require_apart(output, [data])
    distributed.claim_gpu(device)
    by_name = model is None and encoder is None
    loaded = load_quickly(guard, device) if by_name else None
    loaded = loaded or options.open_guard(guard, model, device, encoder)
    loaded = loaded if adapter else loaded.without_adapter()
    require(
        not loaded.adapter or (distributed.launched_ranks() == 1 and not shards),
        f"The adapter {loaded.adapter} learns from the rows in their order, so its run can be "
        "neither split nor resumed. Run one process without --shards, or pass --no-adapter.",
    )
    require(
        loaded.drift is not None or not fail_on_drift,
        "This guard has no drift monitor. Fit it with a detector, or leave out --fail-on-drift.",
    )
    require(not heatmap or (loaded.detector and loaded.detector.has_heatmap), NO_HEATMAP)
    require(not heatmap or output, "--heatmap adds a column to the verdicts. Pass --output too.")
    read = options.Reader.of(locals())
    source = open_data(read(data), loaded.model.modality)
    require(source.size, f"{data} has no rows. Check the file.")
    loaded = loaded.with_modality(for_source(loaded.model.modality, source))
    folder = sharding.folder(resume and not loaded.adapter, shards, output or report)

    findings = Findings(loaded, clustered=bool(report))
    loading = options.typed({"model": model, "encoder": encoder})
    invocation = Invocation(guard, data, output, loading, read.words())

    with ExitStack() as stack:
        coordinator = stack.enter_context(distributed.coordinated(findings.guard, [source], folder))
        if coordinator is None:
            return
        write = stack.enter_context(table_writer(output)) if output else None
        if write and report and loaded.detector:
            write = stack.enter_context(with_column(write, "cluster", findings.cluster_column))
        write_page = stack.enter_context(page_writer(report))
        page = CheckReport.of(findings, source, invocation)
        tally = page if report else Tally()
        shared = folder or coordinator.ranks.size > 1
        batches = coordinator.judged(logits) if shared else findings.guard.judged(source)
        with progress.showing(), progress.task(f"Checking {data}", source.size) as advance:
            for batch, judged in batches:
                verdict = findings.verdict([findings.add(batch, judged)], logits)
                if write:
                    columns = verdict.columns(logits, heatmap)
                    # `update` reads these rows again, from a file that may be rewritten by then.
                    if "text" not in columns and data.suffix.lower() in FILES_OF_ROWS:
                        columns["digest"] = [digest_of(row.item) for row in batch.rows()]
                    write(columns)
                tally.add(verdict)
                advance(len(verdict))
        if write_page:
            write_page(page.html())
        if output and (copy := rescue_reviews(output)):
            display.say(f"The earlier {output} held reviews. They are now in {copy}.")
    sharding.say_resumed(coordinator.resumed_rows)
    summarise(findings, tally, source, invocation)
    for path in filter(None, (output, report)):
        display.say(f"Wrote {path}")
    if by_name:
        leave_briefs(guard, loaded)
    if fail_on_drift and loaded.drift is not None and loaded.drift.alarm:
        raise Exit(DRIFT_EXIT_CODE)
