"""Tables and text files, as people and spreadsheets save them."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import chardet
import pyarrow as pa
import pyarrow.parquet as pq

from shiftguard.data.batch import Row, Source
from shiftguard.data.columns import Columns
from shiftguard.errors import ShiftguardError, first_line, require

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".txt", ".parquet")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for one column, where a comma is part of the text
_TITLE_LINES = 50
_ENCODING_SAMPLE = 8_000_000

Records = Iterator[tuple[int, dict[str, Any]]]  # each with its line number
csv.field_size_limit(max(csv.field_size_limit(), 2**26))


def open_table(path: Path, columns: Columns, encoding: str | None) -> Source:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _open_parquet(path, columns)
    encoding = encoding or _encoding(path)
    read: Callable[[TextIO, Columns], Records] = {
        ".txt": _lines,
        ".csv": _cells,
        ".tsv": _cells,
    }.get(suffix, _objects)

    def rows() -> Iterator[Row]:
        header, found = None, {}
        with _decoded(path, encoding) as file:
            for line, record in read(file, columns):
                if record.keys() != header:
                    header, found = record.keys(), columns.find(record, f"{path}, line {line},")
                yield columns.row(record, found, f"{path}:{line}", path.parent)

    # Counting reads the whole file, so a malformed line is reported before the model runs.
    return Source.of_rows(str(path), sum(1 for _ in rows()), rows)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        sample = file.read(_ENCODING_SAMPLE)
    found = chardet.detect(
        sample,
        max_bytes=_ENCODING_SAMPLE,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=["utf-7"],  # plain text can look like it
    )["encoding"]
    return "utf-8" if found in (None, "ascii") else str(found)


@contextmanager
def _decoded(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield file
    except (UnicodeError, LookupError) as error:
        raise ShiftguardError(
            f"{path} cannot be read as {encoding} ({error}). Save it as UTF-8, or name its "
            "encoding with --encoding or sg.Data(..., encoding=...)."
        ) from error


def _lines(file: TextIO, columns: Columns) -> Records:
    for line, text in enumerate(file, 1):
        if text.strip():
            yield line, {columns.input_names[0]: text.rstrip("\r\n")}


def _objects(file: TextIO, columns: Columns) -> Records:
    for line, text in enumerate(file, 1):
        if text.strip():
            try:
                record = json.loads(text)
            except ValueError as error:
                raise ShiftguardError(f"{file.name}, line {line}, is not JSON: {error}") from error
            require(isinstance(record, dict), f"{file.name}, line {line}, is not a JSON object.")
            yield line, record


def _cells(file: TextIO, columns: Columns) -> Records:
    skipped, separator, header = _find_header(file, columns)
    file.seek(0)
    lines: Iterator[str] = islice(file, skipped, None)
    if separator in ("\t", _NO_SEPARATOR):
        lines = map(_protect_leading_quotes(separator), lines)
    reader = csv.reader(lines, delimiter=separator, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            # Files that were joined repeat their header.
            repeated = len(header) > 1 and [cell.strip() for cell in cells] == header
            if any(map(str.strip, cells)) and not repeated:
                require(
                    not any(map(str.strip, cells[len(header) :])),
                    f"{file.name}, line {line}, has {len(cells)} cells under a header of "
                    f"{len(header)}. Put quotes around text that contains {separator!r}.",
                )
                cells += [""] * (len(header) - len(cells))
                yield line, dict(zip(header, cells, strict=False))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ShiftguardError(
            f"{file.name}, line {line}, has broken quoting ({error}). "
            'Put the cell in quotes, and write each quote inside it as "".'
        ) from error


def _protect_leading_quotes(separator: str) -> Callable[[str], str]:
    """Without commas to escape, people type `"Great" film` with no quoting around it."""
    bare = re.compile(
        rf'(?<![^{separator}])"[^"{separator}]+"[^"{separator}\r\n][^{separator}\r\n]*'
    )
    return lambda line: bare.sub(lambda cell: '"' + cell[0].replace('"', '""') + '"', line)


def _find_header(file: TextIO, columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names the input column: its number, its separator and its cells."""
    lines = list(islice(file, _TITLE_LINES))
    for number, line in enumerate(lines, 1):
        splits = {
            separator: [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])]
            for separator in (_NO_SEPARATOR, *_SEPARATORS)
            if separator in line or separator == _NO_SEPARATOR
        }
        fitting = [separator for separator in splits if columns.has_input(splits[separator])]
        if fitting:
            separator = max(fitting, key=lambda separator: len(splits[separator]))
            columns.find(splits[separator], file.name)
            return number, separator, splits[separator]
    first = next((line.strip() for line in lines if line.strip()), "")
    columns.find([cell[:40] for cell in re.split(f"[{_SEPARATORS}]", first) if cell], file.name)
    raise ShiftguardError(f"{file.name} has a header that mixes separators. Use one throughout.")


def _open_parquet(path: Path, columns: Columns) -> Source:
    @contextmanager
    def opened() -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise ShiftguardError(f"{path} is not readable Parquet: {first_line(error)}") from error

    with opened() as file:
        found = columns.find(file.schema_arrow.names, str(path))
        size = file.metadata.num_rows

    def rows() -> Iterator[Row]:
        with opened() as file:
            blocks = file.iter_batches(256, columns=list({*found.values()}), use_threads=False)
            records = (record for block in blocks for record in block.to_pylist())
            for number, record in enumerate(records, 1):
                yield columns.row(record, found, f"{path}:{number}", path.parent)

    return Source.of_rows(str(path), size, rows)
