"""Printing to the terminal. The user's text is never taken for markup or control codes."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def plain(value: object) -> Text:
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", str(value)))


def say(message: str, style: str = "") -> None:
    Console().print(plain(message), style=style, soft_wrap=True)


def facts(rows: Iterable[tuple[str, object]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in rows:
        grid.add_row(plain(name), plain(value))
    Console().print(grid)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of numbers are set to the right."""
    cells = [list(map(plain, row)) for row in rows]
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for at, name in enumerate(header):
        numeric = all(re.match(r"[-+−]?\d|-?$", row[at].plain) for row in cells)
        shown.add_column(plain(name), justify="right" if numeric else "left", overflow="fold")
    for row in cells:
        shown.add_row(*row)
    Console().print(shown)
