"""CSV and TSV files."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import dropwhile, islice
from pathlib import Path

from shiftguard.data.columns import Columns
from shiftguard.data.options import Data
from shiftguard.data.tables.headers import TOP_LINES, Header, find_header, width
from shiftguard.data.tables.lines import Records, read_lines
from shiftguard.data.tables.quotes import AS_CHARACTERS, Parsed, checked_column, checked_table
from shiftguard.errors import ShiftguardError

_NO_SEPARATOR = "\x1f"  # for one column, where a comma is part of the text
_SEPARATORS = (_NO_SEPARATOR, ",", ";", "\t", "|")

csv.field_size_limit(max(csv.field_size_limit(), 2**26))


def records(path: Path, columns: Columns, options: Data) -> Records:
    top = list(islice(read_lines(path, options), TOP_LINES))
    if top and options.header and re.fullmatch(r"sep=.\s*", top[0][1]):  # a hint for Excel
        top[0] = (top[0][0], "")
    grids = {}
    for separator in _SEPARATORS:
        rows = list(_rows(top, separator, options, None))
        whole = rows[:-1] if len(top) == TOP_LINES and len(rows) > 1 else rows  # it may be cut
        grids[separator] = {row.line: row.cells for row in whole if width(row.cells)}
    header = find_header(grids, columns, options, str(path))
    yield from header.records(_body(path, header, options), str(path))


def _body(path: Path, header: Header, options: Data) -> Iterator[tuple[int, list[str]]]:
    lines = dropwhile(lambda x: x[0] < header.line, read_lines(path, options))
    rows = _rows(lines, header.separator, options, path)
    if header.line:
        next(rows)
    if options.quotes is None and len(header.names) > 1:
        rows = checked_table(rows, len(header.names), header.separator, str(path))
    elif options.quotes is None:
        rows = checked_column(rows, "\t" if path.suffix.lower() == ".tsv" else ",", str(path))
    return ((row.line, row.cells) for row in rows)


def _rows(
    lines: Iterable[tuple[int, str]], separator: str, options: Data, strict: Path | None
) -> Iterator[Parsed]:
    """`strict` names a file whose quoting must hold."""
    taken: dict[int, str] = {}  # the lines of the current row
    bare = separator in ("\t", _NO_SEPARATOR) and options.quotes is None
    protect = _protect_leading_quotes(separator) if bare else str

    def texts() -> Iterator[str]:
        for number, text in lines:
            taken[number] = text
            yield protect(text) if '"' in text else text

    quotes = None if options.quotes is False else '"'
    try:
        for cells in csv.reader(
            texts(), delimiter=separator, quotechar=quotes, strict=bool(strict)
        ):
            yield Parsed(min(taken), cells, "".join(taken.values()))
            taken.clear()
    except csv.Error as error:
        if strict:
            raise ShiftguardError(
                f"{strict}, line {min(taken)}, has broken quoting ({error}). Put the cell in "
                f'quotes, and write each quote inside it as "". {AS_CHARACTERS}'
            ) from error


def _protect_leading_quotes(separator: str) -> Callable[[str], str]:
    """Without commas to escape, people type `"Great" film` with no quoting around it."""
    bare = re.compile(
        rf'(?<![^{separator}])"[^"{separator}]+"[^"{separator}\r\n][^{separator}\r\n]*'
    )
    return lambda line: bare.sub(lambda cell: '"' + cell[0].replace('"', '""') + '"', line)
