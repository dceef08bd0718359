"""The options of the commands that resume, and that run under torchrun."""

from pathlib import Path
from typing import Annotated

from typer import Option

Resume = Annotated[
    bool,
    Option(help="Keep finished batches, so that a killed run goes on."),
]
Shards = Annotated[
    Path | None,
    Option(help="Where to keep them. By default, beside the output."),
]


def folder(resume: bool, shards: Path | None, output: Path | None) -> Path | None:
    """The default is hidden, so that it is never read as part of an image folder."""
    place = output and output.resolve()
    beside = place and place.parent / f".{place.name}.shards"
    return (shards or beside) if resume else None


def say_resumed(rows: int) -> None:
    from shiftguard.cli import display

    if rows:
        display.say(f"Resumed: {rows:,} rows were done by an earlier run.", "dim")
