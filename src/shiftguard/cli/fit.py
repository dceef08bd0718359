from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

from shiftguard.cli import options, sharding


def fit(
    model: options.Model,
    held_out: options.HeldOut,
    output: Annotated[Path, Option("--output", "-o", help="The folder to save the guard in.")],
    train: options.Train = None,
    outliers: options.Outliers = None,
    detector: Annotated[str, Option(help="A name, 'NAME(OPTION=VALUE)' or 'none'.")] = "auto",
    adapter: Annotated[str, Option(help="Likewise; 'auto' is the safe one.")] = "none",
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
    precision: Annotated[
        str | None, Option(help="bfloat16 or float16 for half precision, or int8 on the CPU.")
    ] = None,
    accelerate: Annotated[bool, Option(help="Let the model move to a faster runtime.")] = True,
    fast_decoding: Annotated[
        bool, Option("--fast-decoding", help="Decode large JPEGs at a reduced size.")
    ] = False,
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
    resume: sharding.Resume = True,
    shards: sharding.Shards = None,
) -> None:
    """Fit a guard for a model on normal data, and save it."""
    from shiftguard import distributed
    from shiftguard.cli import display
    from shiftguard.cli.summaries import describe
    from shiftguard.core import progress
    from shiftguard.data import open_data
    from shiftguard.guard import saving
    from shiftguard.guard.fitting import Job, set_up
    from shiftguard.guard.guard import Guard
    from shiftguard.guard.quick_start import leave_briefs

    read = options.Reader.of(locals())
    saving.require_free(output)
    distributed.claim_gpu(device)
    guard = Guard(
        **options.model_arguments(model),
        detector=None if detector.lower() == "none" else detector,
        adapter=None if adapter.lower() == "none" else adapter,
        encoder=options.encoder_argument(encoder),
        false_alarms=false_alarms,
        certainty=certainty,
        head=head,
        classes=options.class_names(classes),
        prompts=prompts or None,
        negatives=options.class_names(negatives, "--negatives"),
        task=cast(Any, task),
        prefix=prefix,
        device=device,
        batch_size=batch_size,
        precision=precision,
        accelerate=accelerate,
        fast_decoding=fast_decoding,
    )
    data = (read(held_out), read(train), read.inputs(outliers))
    sources = [open_data(x, guard.model.modality) if x else None for x in data]
    # Here, and not in `fit`, so that every rank settles its own modality alike.
    ready, job, _ = set_up(guard.model, Job.of(guard.model, guard.fitted, guard.adapter, sources))
    guard, sources = guard.with_modality(ready.modality), [job.held_out, job.train, job.outliers]
    folder = sharding.folder(resume, shards, output)
    with distributed.coordinated(guard, sources, folder) as coordinator:
        if coordinator is None:
            return
        normal, more, strange = coordinator.shared_sources()
        with progress.showing():
            guard.fit(normal, train=more, outliers=strange)
        guard.save(output)
    sharding.say_resumed(coordinator.resumed_rows)
    display.say(f"Saved the guard in {output}", "bold")
    display.facts(describe(guard))
    leave_briefs(output, guard)
