"""Telling a cell of several lines from rows that two stray quotes have merged.

Both are valid CSV, so the rest of the file has to tell. Where it does not, the file is refused.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import NamedTuple

from shiftguard.data.tables.headers import NUMBER
from shiftguard.errors import ShiftguardError

AS_CHARACTERS = (
    "If quotes are ordinary characters in this file, pass --no-quotes or "
    "sg.Data(..., quotes=False)."
)
_SAMPLE = 256  # rows that show what each column holds
_AFTER_A_COMMA = re.compile(r"""[\s"”’»]|'(?!\w)|\d{3}(?!\d)""")  # in prose
_TEXT = ""  # the kind of any cell that is no number
_BREAK = re.compile("\r\n?|\n")


class Parsed(NamedTuple):
    line: int  # that the row starts on
    cells: list[str]
    raw: str  # as the file has it


def checked_table(
    rows: Iterator[Parsed], size: int, separator: str, where: str
) -> Iterator[Parsed]:
    """In merged rows, cells like those of the other columns stand around most line breaks."""
    sample = list(islice(rows, _SAMPLE))
    usual = _kinds(cell for row in sample for cell in enumerate(row.cells))
    doubted, plain = None, 0
    for row in chain(sample, rows):
        for at, cell in enumerate(row.cells[:size]):
            if not _may_join_rows(cell, row):
                continue
            known = usual | _kinds(enumerate(row.cells))
            lines = [x.split(separator) for x in _BREAK.split(cell) if x.strip()]
            alike = [_kinds(_around(*pair, at, size)) & known for pair in pairwise(lines)]
            if 2 * sum(any(kind != _TEXT for _, kind in x) for x in alike) > len(alike):
                raise _refusal(row, where)
            if 2 * sum(map(bool, alike)) > len(alike):
                doubted, plain = doubted or row, plain - 1
            else:
                plain += 1
        yield row
    # Mere words around a break may be chance, where most cells of several lines have none.
    if doubted and plain <= 0:
        raise _refusal(doubted, where)


def checked_column(rows: Iterator[Parsed], separator: str, where: str) -> Iterator[Parsed]:
    """Any line of one column looks like a row. So its cells of several lines are trusted only if
    a program wrote the file, which quotes just the cells that need it, or all of them."""
    doubted, written, typed, needless, bare = None, 0, 0, 0, False
    for row in rows:
        cell = "".join(row.cells)
        special = '"' in cell or separator in cell
        if not row.raw.startswith('"') or row.raw.count('"') != cell.count('"') * 2 + 2:
            typed, bare = typed + special, bare or bool(cell.strip())
        elif _may_join_rows(cell, row):
            doubted, written = doubted or row, written + 1 + ('"' in cell)
        elif special or _BREAK.search(cell) or not cell:
            written += 1
        else:
            needless += 1
        yield row
    # The doubted cell cannot vouch for itself.
    if doubted and written - 1 + (-needless if bare else needless) <= typed:
        raise _refusal(doubted, where)


def _may_join_rows(cell: str, row: Parsed) -> bool:
    """Excel and `csv.writer` end a row with CR LF, and leave a plain LF inside a cell."""
    if "\n" not in cell and "\r" not in cell:
        return False
    ending = row.raw[len(row.raw.rstrip("\r\n")) :]
    return not ending or ending in _BREAK.findall(cell)


def _around(upper: list[str], lower: list[str], at: int, size: int) -> Iterable[tuple[int, str]]:
    """The cells by column that would end one row and start the next, around their cell `at`."""
    after = size - 1 - at
    if len(upper) <= after or len(lower) <= at:
        return ()
    ending = enumerate(upper[len(upper) - after :], at + 1)
    if _AFTER_A_COMMA.match(lower[at] or " ") or NUMBER.fullmatch(lower[at]):
        return ending  # a text seldom starts like that, so what is before it tells nothing
    return chain(enumerate(lower[:at]), ending)


def _kinds(cells: Iterable[tuple[int, str]]) -> set[tuple[int, str]]:
    """What cells of one column may share: their spelling but for digits, or a broader kind."""
    kinds = set()
    for column, cell in cells:
        if cell.strip():
            kinds.add((column, re.sub(r"\d", "0", cell)))
            if not _AFTER_A_COMMA.match(cell):
                kinds.add((column, "0" if NUMBER.fullmatch(cell) else _TEXT))
    return kinds


def _refusal(row: Parsed, where: str) -> ShiftguardError:
    return ShiftguardError(
        f"{where}, line {row.line}, opens a quote that joins {len(_BREAK.split(row.raw.strip()))} "
        f"lines which look like rows. {AS_CHARACTERS} If it is one cell, pass --quotes or "
        "sg.Data(..., quotes=True)."
    )
