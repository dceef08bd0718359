"""Progress bars: silent in library use, shown inside `with showing():`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_display: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextmanager
def showing() -> Iterator[None]:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    ) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


@contextmanager
def task(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the task's bar."""
    display = _display.get()
    if display is None:
        yield lambda done: None
        return
    bar = display.add_task(description, total=total)
    try:
        yield lambda done: display.advance(bar, done)
    finally:
        display.remove_task(bar)
