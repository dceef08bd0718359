"""Tables and text files, as people and spreadsheets save them."""

from collections.abc import Iterator
from pathlib import Path

from shiftguard.data.batch import Row, Source
from shiftguard.data.columns import Columns, Layout
from shiftguard.data.options import Data
from shiftguard.data.tables import delimited, lines, parquet, workbooks

_READERS = {
    ".csv": delimited.records,
    ".tsv": delimited.records,
    ".xlsx": workbooks.records,
    ".jsonl": lines.objects,
    ".ndjson": lines.objects,
    ".txt": lines.texts,
}
SUFFIXES = (*_READERS, ".parquet")


def open_table(path: Path, columns: Columns, options: Data) -> Source:
    if (suffix := path.suffix.lower()) == ".parquet":
        return parquet.open_parquet(path, columns)

    def rows() -> Iterator[Row]:
        header, layout = None, Layout(columns.modality, {}, [])
        for line, record in _READERS[suffix](path, columns, options):
            if record.keys() != header:
                found = columns.find(record, f"{path}, line {line},")
                layout = found.like(layout, f"{path}, line {line},") if header else found
                header = record.keys()
            yield layout.row(record, f"{path}:{line}", path.parent)

    # Counting reads the whole file, so a malformed line is reported before the model runs.
    return Source.of_rows(str(path), sum(1 for _ in rows()), rows)
