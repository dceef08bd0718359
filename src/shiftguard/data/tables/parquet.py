"""Parquet files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from shiftguard.data.batch import Row, Source
from shiftguard.data.class_names import Names, named
from shiftguard.data.columns import Columns
from shiftguard.data.options import Data
from shiftguard.data.tables.lines import Records
from shiftguard.errors import ShiftguardError, first_line


def open_parquet(path: Path, columns: Columns) -> Source:
    with _opened(path) as file:
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        header = [x for x in file.schema_arrow.names if x not in index or columns.is_known(x)]
        layout = columns.find(header, str(path))
        names = _class_names(file.schema_arrow, layout.fields.get("label"))
        size = file.metadata.num_rows

    def rows() -> Iterator[Row]:
        for number, record in _records(path, layout.used):
            yield named(layout.row(record, f"{path}:{number}", path.parent), names)

    return layout.describing(Source.of_rows(str(path), size, rows))


def records(path: Path, columns: Columns, options: Data) -> Records:
    return _records(path, None)


def _records(path: Path, names: list[str] | None) -> Records:
    with _opened(path) as file:
        blocks = file.iter_batches(256, columns=names, use_threads=False)
        yield from enumerate((record for block in blocks for record in block.to_pylist()), 1)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise ShiftguardError(f"{path} is not readable Parquet: {first_line(error)}") from error


def _class_names(schema: pa.Schema, column: str | None) -> Names:
    """Hugging Face keeps a `ClassLabel`'s names in the schema."""
    try:
        return list(
            json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        )
    except (TypeError, KeyError, ValueError):
        return None
