"""Excel workbooks."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from shiftguard.data.columns import Columns
from shiftguard.data.options import Data
from shiftguard.data.tables.headers import TOP_LINES, Header, find_header, width
from shiftguard.data.tables.lines import Records
from shiftguard.errors import ShiftguardError, first_line, require


def records(path: Path, columns: Columns, options: Data) -> Records:
    """Of the one visible sheet that holds a table of inputs. A formula gives its saved value."""
    import openpyxl

    try:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            sheet, header = _find_table(workbook, columns, options, path)
            rows = (row for row in _rows(sheet, options) if row[0] > header.line)
            yield from header.records(rows, str(path))
    except ShiftguardError:
        raise
    except Exception as error:  # zip, XML and openpyxl each fail in their own ways
        raise ShiftguardError(
            f"{path} is not a readable workbook ({first_line(error)}). Save it again, or as .csv."
        ) from error


def _find_table(workbook: Any, columns: Columns, options: Data, path: Path) -> tuple[Any, Header]:
    grids = {}
    for sheet in (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"):
        top = {line: x for line, x in islice(_rows(sheet, options), TOP_LINES) if width(x)}
        if top:
            size = max(map(width, top.values()))
            grids[sheet] = {line: (cells + [""] * size)[:size] for line, cells in top.items()}
    require(grids, f"{path} has no rows. Check the file.")
    naming = [x for x, grid in grids.items() if any(map(columns.has_input, grid.values()))]
    sheet, *others = naming if naming and options.header else grids
    require(
        not others,
        f"{path} has the sheets {', '.join(repr(x.title) for x in (sheet, *others))}. Save the "
        "one to read as a file of its own.",
    )
    return sheet, find_header({"": grids[sheet]}, columns, options, str(path))


def _rows(sheet: Any, options: Data) -> Iterator[tuple[int, list[str]]]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs declare fewer rows than they write
    for line, cells in islice(enumerate(sheet.values, 1), options.skip_lines, None):
        yield line, ["" if cell is None else unescape(str(cell)) for cell in cells]
