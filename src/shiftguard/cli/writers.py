"""Reports, and tables written a batch at a time as CSV, JSON, JSON Lines or Parquet."""

import csv
import json
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, count, repeat
from pathlib import Path
from typing import Any

from shiftguard.core.files import replacing
from shiftguard.data.reviews.inputs import FORMULA_STARTS
from shiftguard.data.reviews.records import holds_reviews
from shiftguard.errors import require
from shiftguard.guard.records import Columns, json_records, rows

Write = Callable[[Columns], None]
_TEXT_COLUMNS = ("source", "text", "label_name", "explanation", "error")


@contextmanager
def table_writer(path: Path) -> Iterator[Write]:
    """The file appears, whole, only if the block succeeds."""
    writers = {".csv": _csv, ".json": _json, ".jsonl": _json_lines, ".parquet": _parquet}
    require(path.suffix.lower() in writers, f"{path} must end in one of {', '.join(writers)}.")
    with replacing(path) as partial, writers[path.suffix.lower()](partial) as write:
        yield write


def rescue_reviews(path: Path) -> Path | None:
    """Copies a file that is about to be replaced, if a reviewer has written in it."""
    if not (path.is_file() and holds_reviews(path)):
        return None
    names = (path.with_stem(f"{path.stem}.reviewed-{number}") for number in count(1))
    copy = next(name for name in names if not name.exists())
    with replacing(copy) as partial:
        shutil.copy2(path, partial)
    return copy


@contextmanager
def with_column(write: Write, name: str, values: Callable[[], Any]) -> Iterator[Write]:
    """Holds the rows back on disk, for a column that is known only after the last of them."""
    with tempfile.TemporaryFile() as file:
        yield lambda columns: pickle.dump(columns, file)
        column, end, row = values().numpy(), file.tell(), 0
        file.seek(0)
        while file.tell() < end:
            columns = pickle.load(file)
            write({**columns, name: column[row : (row := row + len(columns["source"]))]})


@contextmanager
def page_writer(path: Path | None) -> Iterator[Callable[[str], object] | None]:
    """For a report, if one is wanted. A wrong place shows now, and not after the work."""
    if path is None:
        yield None
        return
    require(path.suffix.lower() in (".html", ".htm"), f"{path} must end in .html.")
    require(not path.is_dir(), f"{path} is a folder. Name a file to write.")
    with replacing(path) as partial:
        yield lambda page: partial.write_text(page, encoding="utf-8")


def _as_cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and value.lstrip(" \n").startswith(FORMULA_STARTS)
    return f"'{value}" if is_formula else value


@contextmanager
def _csv(path: Path) -> Iterator[Write]:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        # Quoting all text keeps "a;=1" one cell where the spreadsheet splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)

        def write(columns: Columns) -> None:
            if not file.tell():
                csv.writer(file).writerow(columns)
            writer.writerows(map(_as_cell, row) for row in rows(columns))

        yield write


@contextmanager
def _json_lines(path: Path) -> Iterator[Write]:
    with path.open("w", encoding="utf-8") as file:
        yield lambda columns: file.writelines(f"{json.dumps(x)}\n" for x in json_records(columns))


@contextmanager
def _json(path: Path) -> Iterator[Write]:
    with path.open("w", encoding="utf-8") as file:
        separators = chain(["\n"], repeat(",\n"))
        file.write("[")
        yield lambda columns: file.writelines(
            next(separators) + json.dumps(record) for record in json_records(columns)
        )
        file.write("\n]\n")


@contextmanager
def _parquet(path: Path) -> Iterator[Write]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def array(name: str, column: Any) -> Any:
        if name == "heatmap":
            return pa.array([x.tolist() for x in column], pa.list_(pa.list_(pa.float32())))
        if name not in _TEXT_COLUMNS:
            return pa.array(column)
        texts = (json.dumps(x) if isinstance(x, list) else x for x in column)
        return pa.array([x and x.encode(errors="replace") for x in texts], pa.string())

    writer = None
    with ExitStack() as stack:

        def write(columns: Columns) -> None:
            nonlocal writer
            table = pa.table({name: array(name, column) for name, column in columns.items()})
            writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema))
            writer.write_table(table)

        yield write
