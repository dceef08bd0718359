"""Telling a cell of several lines from rows that two stray quotes have merged.

Both are valid CSV. In merged rows, the other columns' cells stand around each line break.
"""

import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice, pairwise

from shiftguard.data.tables.headers import Header
from shiftguard.errors import ShiftguardError

AS_CHARACTERS = (
    "If quotes are ordinary characters in this file, pass --no-quotes or "
    "sg.Data(..., quotes=False)."
)
_AS_QUOTING = "If it is one cell, pass --quotes or sg.Data(..., quotes=True)."
_SAMPLE = 256  # rows that show what each column holds
_ZEROS = str.maketrans("123456789", "0" * 9)

Rows = Iterator[tuple[int, list[str]]]


def without_merged_rows(rows: Rows, header: Header, where: str) -> Rows:
    """Passes the rows on, and refuses one that looks like several."""
    sample, size, warned = list(islice(rows, _SAMPLE)), len(header.names), False
    usual = [{_shape(x[at]) for _, x in sample if at < len(x)} - {""} for at in range(size)]
    for line, cells in chain(sample, rows):
        for at, cell in enumerate(cells[:size]):
            if "\n" not in cell and "\r" not in cell:
                continue
            breaks = _around_breaks(cell, at, size, header.separator)
            whole = [around for around in breaks if around is not None]
            if 2 * len(whole) < len(breaks) or not whole:
                continue
            alike = sum(any(_shape(x) in usual[i] for i, x in y.items()) for y in whole)
            problem = f"{where}, line {line}, opens a quote that joins {len(breaks) + 1} lines"
            if header.separator == "\t" or 2 * alike >= len(breaks):
                raise ShiftguardError(
                    f"{problem} which look like rows. {AS_CHARACTERS} {_AS_QUOTING}"
                )
            # With only prose beside it, nothing tells the two apart.
            if not warned and all(" " in x for x in (*cells[:at], *cells[at + 1 : size])):
                warnings.warn(
                    f"{problem} into one row. {AS_CHARACTERS} {_AS_QUOTING}", stacklevel=2
                )
                warned = True
        yield line, cells


def _around_breaks(cell: str, at: int, size: int, separator: str) -> list[dict[int, str] | None]:
    """For each line break, the cells by column that would end one row and start the next."""
    lines = [x.split(separator) for x in re.split("[\r\n]", cell) if x.strip()]
    after, found = size - 1 - at, []
    for upper, lower in pairwise(lines):
        around = dict(enumerate(lower[:at])) | dict(enumerate(upper[len(upper) - after :], at + 1))
        found.append(around if len(upper) > after and len(lower) > at else None)
    return found


def _shape(cell: str) -> str:
    """Alike for ids, dates and numbers of one length."""
    return cell.translate(_ZEROS)
