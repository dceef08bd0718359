"""Telling a table of verdicts from other data, and reading all of its columns."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from shiftguard.data import tables
from shiftguard.data.columns import Columns, canonical
from shiftguard.data.objects import is_instance
from shiftguard.data.options import Data
from shiftguard.data.reviews.words import NORMAL, OUTLIER
from shiftguard.errors import ShiftguardError, first_line
from shiftguard.modalities import BY_NAME

Record = Mapping[str, Any]
_MARKS = {"unknown", "p value"}  # verdicts have one of these, and a second column of their own
_OWN = {*_MARKS, "source", "calibrated", "stream"}
_NO_REVIEW = (
    *("source", "text", "image", "label", "label name", "confidence", "logits", "score", "p value"),
    *("unknown", "calibrated", "explanation", "error", "heatmap", "cluster", "digest"),
    *("text pair", "messages"),
    *("id", "stream", "time", "", "unnamed: 0", "index level 0"),
)


def verdict_records(data: Any, or_reviews: bool = False) -> Iterator[Record] | None:
    """With canonical column names, or None if the data is no table of verdicts.

    With `or_reviews`, a column `review` is enough, as the others may have been deleted.
    """
    options = data if isinstance(data, Data) else Data(data)
    or_reviews &= canonical(options.input_column) != "review"
    for column in ("p_value", "unknown", "review")[: 2 + or_reviews]:
        with suppress(ShiftguardError, OSError):  # reading it as other data will say what is wrong
            records = (
                {canonical(k): x for k, x in row.items()} for row in _records(options, column)
            )
            names = (first := next(records, {})).keys()
            if (names & _MARKS and len(names & _OWN) > 1) or (or_reviews and "review" in names):
                return chain([first], records)
    return None


def added_columns(records: Iterable[Record]) -> list[str]:
    columns = dict.fromkeys(column for record in records for column in record)
    return [x for x in columns if x not in _NO_REVIEW]


def holds_reviews(path: Path) -> bool:
    """Whether a reviewer has written in this file of verdicts."""
    # Whatever a spreadsheet has saved it as, the words that matter are ASCII.
    data = Data(path, encoding="latin-1" if path.suffix.lower() == ".csv" else None)
    with suppress(ShiftguardError, OSError):
        for record in verdict_records(data, or_reviews=True) or ():
            cells = {x: canonical(cell_text(record[x])) for x in added_columns([record])}
            if cells.get("review") or any(x in (*NORMAL, *OUTLIER) for x in cells.values()):
                return True
            if not cells and path.suffix.lower() in (".csv", ".parquet"):  # nor has any other row
                break
    return False


def _records(options: Data, column: str) -> Iterable[Record]:
    data = options.data
    if is_instance(data, "pandas", "DataFrame"):
        data = dict(data.items())
    if isinstance(data, Mapping) and canonical(column) in map(canonical, data):
        return (dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=False))
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if path.suffix.lower() in set(tables.SUFFIXES) - {".txt"}:
            columns = Columns(BY_NAME["text"](), column)
            return (record for _, record in tables.records(path, columns, options))
        if path.suffix.lower() == ".json":
            try:
                data = json.loads(path.read_bytes())
            except ValueError as error:
                raise ShiftguardError(f"{path} is not JSON: {first_line(error)}") from error
    return data if isinstance(data, list) and data and isinstance(data[0], Mapping) else ()


def cell_text(value: Any) -> str:
    import pandas

    if pandas.isna(value) is True:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
