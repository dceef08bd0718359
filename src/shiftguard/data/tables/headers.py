"""Finding a table's header below any title. A line that may be a row of data is never taken."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shiftguard.data.columns import NAME_THE_INPUT, Columns
from shiftguard.data.options import Data
from shiftguard.data.tables.lines import Records
from shiftguard.errors import ShiftguardError, require

TOP_LINES = 100  # that are looked at
_TITLE_LINES = 50
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_NO_HEADER = "If it has no header, pass --no-header or sg.Data(..., header=False)."

Grid = Mapping[int, list[str]]  # the cells of each row that is not empty, by its line number


@dataclass(frozen=True)
class Header:
    line: int  # 0 if there is none
    separator: str
    names: list[str]

    def records(self, rows: Iterable[tuple[int, list[str]]], where: str) -> Records:
        """Of the rows below it."""
        size = len(self.names)
        for line, cells in rows:
            stripped = [cell.strip() for cell in cells]
            # CSV writers mark the empty cell of a single column, so that its row is not lost.
            blank = not any(stripped) and not (self.separator and size == 1 and cells == [""])
            # Files that were joined repeat their header.
            if blank or (self.line and size > 1 and stripped == self.names):
                continue
            if any(stripped[size:]):
                quote = f"Put quotes around text that contains {self.separator!r}."
                raise ShiftguardError(
                    f"{where}, line {line}, has {width(cells)} cells in a table of {size} columns. "
                    + (quote if self.separator else "Give each column a name.")
                )
            yield line, dict(zip(self.names, cells + [""] * (size - len(cells)), strict=False))


def width(cells: list[str]) -> int:
    """Up to the last cell that is not empty."""
    return max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)


def find_header(grids: Mapping[str, Grid], columns: Columns, options: Data, where: str) -> Header:
    """`grids` holds the top of the table as each possible separator splits it."""
    if not options.header:
        return _numbered(grids, columns, where)
    candidates = _candidates(grids, columns)
    if options.skip_lines is not None:
        candidates = [x for x in candidates if x.line == min(grids[x.separator])]
    if not candidates:
        raise ShiftguardError(_why_none(grids, columns, where))
    header, *later = candidates
    # A title that is just "Text" must not pass for the header of one column.
    fuller = [x for x in later if len(header.names) == 1 and _known(x, columns) > 1]
    doubted = fuller[0] if fuller else None if _is_header(header, grids, columns) else header
    if doubted and options.skip_lines is None:
        line, first = next(iter(grids[doubted.separator].items()))
        other = f"If the columns are {_listed(first)}, there is no column {_wanted(columns)}. "
        raise ShiftguardError(
            f"{where}, line {doubted.line}, may be its header or a row of data. If it is the "
            f"header, pass --skip-lines {doubted.line - 1} or sg.Data(..., skip_lines="
            f"{doubted.line - 1}). {f'{other}{NAME_THE_INPUT} ' * (line < doubted.line)}"
            + _NO_HEADER
        )
    columns.find(header.names, where)
    return header


def _candidates(grids: Mapping[str, Grid], columns: Columns) -> list[Header]:
    """The lines that name the input, each as split into the most cells."""
    found: dict[int, Header] = {}
    for separator, grid in grids.items():
        for line, cells in list(grid.items())[:_TITLE_LINES]:
            names = [cell.strip() for cell in cells]
            features = columns.takes_numbers and width(names) > 1 and _are_names(names, columns)
            widest = line not in found or len(names) > len(found[line].names)
            if widest and (features or columns.has_input(names)):
                found[line] = Header(line, separator, names)
    return [found[line] for line in sorted(found)]


def _known(header: Header, columns: Columns) -> int:
    return sum(columns.is_known(name) and not NUMBER.fullmatch(name) for name in header.names)


def _are_names(cells: list[str], columns: Columns) -> bool:
    """Numbers are data, but for the 0, 1, 2 that pandas writes over columns without names."""
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    counted = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
    others = (cell for cell in cells if cell and cell not in numbers)
    return not numbers or (counted and all(map(columns.is_known, others)))


def _stands_out(header: Header, below: list[list[str]], columns: Columns) -> bool:
    """As `text,2023,2024` does: the exact name, and a number unlike the cells beneath it."""
    shapes = {(at, re.sub(r"\d", "0", x.strip())) for row in below for at, x in enumerate(row)}
    numbers = {at: name for at, name in enumerate(header.names) if NUMBER.fullmatch(name)}
    exact = set(header.names).difference(numbers.values()).intersection(columns.input_names)
    unlike = any((at, re.sub(r"\d", "0", name)) not in shapes for at, name in numbers.items())
    return bool(exact) and (unlike or not header.names[0])  # pandas leaves its index unnamed


def _is_header(header: Header, grids: Mapping[str, Grid], columns: Columns) -> bool:
    grid, size = grids[header.separator], width(header.names)
    evident = _known(header, columns) > 1  # such as `text` and `label`
    below = [cells for line, cells in grid.items() if line > header.line]
    if not (evident or _are_names(header.names, columns) or _stands_out(header, below, columns)):
        return False
    above = [line for line in grid if line < header.line]
    if not above or (evident and header.line - 1 not in grid):
        return True
    # A title is narrower than the table, whichever separator splits both.
    for split in grids.values():
        own = width(split.get(header.line, []))
        if (own > 1 or split is grid) and any(width(split.get(x, [])) >= own for x in above):
            return False
    prose = any(cell.startswith(" ") for cell in grid[header.line])
    return evident or (bool(below) and not prose and all(len(cells) >= size for cells in below[:5]))


def _numbered(grids: Mapping[str, Grid], columns: Columns, where: str) -> Header:
    """Without a header, the separator is the one that splits every row alike."""
    sizes = {separator: list(map(len, grid.values())) for separator, grid in grids.items()}
    require(all(sizes.values()), f"{where} has no rows. Check the file.")
    splitting = [separator for separator in grids if sizes[separator][0] > 1]
    even = [separator for separator in splitting if len(set(sizes[separator])) == 1]
    require(
        not splitting or len(even) == 1 or "\t" in even,
        f"{where} has no header, and not just one separator that splits all rows alike. Add a "
        "header, or save a single column as a .txt file.",
    )
    separator = "\t" if "\t" in even else next(iter(even or grids))
    names = [str(number + 1) for number in range(sizes[separator][0])]
    if len(names) == 1 and not (columns.input or columns.takes_numbers):
        names = columns.input_names[:1]
    columns.find(names, where)
    return Header(0, separator, names)


def _why_none(grids: Mapping[str, Grid], columns: Columns, where: str) -> str:
    rows = [(line, cells) for grid in grids.values() for line, cells in grid.items()]
    # Most likely the header is the first line of several cells.
    top = min(rows, key=lambda x: (width(x[1]) < 2, x[0], -width(x[1])), default=(0, []))[1]
    if columns.takes_numbers and len(top) == 1 and not NUMBER.fullmatch(top[0]):
        return (
            f"{where} has the one column {_listed(top)}, and this model takes only numbers. Give "
            "each a column, or save lists as .parquet. For images or texts, pass preprocess=."
        )
    if columns.takes_numbers and top:
        return f"{where} starts with {_listed(top)}, which are not names of columns. {_NO_HEADER}"
    return (
        f"{where} has no column {_wanted(columns)}; its columns are {_listed(top)}. "
        f"{NAME_THE_INPUT} {_NO_HEADER}"
    )


def _wanted(columns: Columns) -> str:
    return " or ".join(map(repr, columns.input_names))


def _listed(cells: list[str]) -> str:
    return ", ".join(repr(cell.strip()[:40]) for cell in cells[:12]) or "none"
