from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from shiftguard.cli import options


def check(
    guard: options.GuardFolder,
    data: options.AnyData,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The verdicts: .csv, .jsonl or .parquet.")
    ] = None,
    logits: Annotated[bool, Option("--logits", help="Write each row's logits too.")] = False,
    model: options.OwnModel = None,
    device: options.Device = None,
    input_column: options.InputColumn = None,
    encoding: options.Encoding = None,
) -> None:
    """Judge each input with a saved guard."""
    from shiftguard import progress
    from shiftguard.cli import display
    from shiftguard.cli.summaries import summarise
    from shiftguard.cli.writers import table_writer
    from shiftguard.data import Data, open_data
    from shiftguard.errors import require
    from shiftguard.evaluation.tally import Tally

    options.require_apart(output, [data])
    tally = Tally()
    with table_writer(output) if output else nullcontext() as write:
        loaded = options.open_guard(guard, model, device)
        reading = Data(data, input_column=input_column, encoding=encoding)
        source = open_data(reading, loaded.model.modality)
        require(source.size, f"{data} has no rows. Check the file.")
        with progress.showing(), progress.task(f"Checking {data}", source.size) as advance:
            for verdict in loaded.stream(source):
                if write:
                    write(verdict.columns(logits))
                tally.add(verdict)
                advance(len(verdict))
    summarise(loaded, tally)
    if output:
        display.say(f"Wrote {output}")
