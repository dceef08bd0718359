"""Finding the inputs of a table of verdicts."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shiftguard.data import tables
from shiftguard.data.columns import canonical
from shiftguard.data.options import Data
from shiftguard.data.reviews.records import Record, cell_text
from shiftguard.data.sources import open_data
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities import Modality, Texts
from shiftguard.modalities.text.rows import conversation_of, form_of, pair_of

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # a CSV file has an apostrophe before these
FILES_OF_ROWS = (*tables.SUFFIXES, ".npy")
_PARTS = {"pair": "text pair", "messages": "messages"}


def digest_of(item: Any) -> str:
    """Shows whether a line still holds the input. No spreadsheet takes it for a number."""
    item = item.name if isinstance(item, Path) else item
    if isinstance(item, str):
        item = item.encode(errors="replace")
    elif not isinstance(item, bytes):
        try:
            item = np.asarray(item).astype(np.float32).tobytes()
        except (TypeError, ValueError):  # a row that could not be judged
            item = b""
    return f"x{xxhash.xxh32_hexdigest(item)}"


def inputs_of(records: list[Record], options: Data, modality: Modality, is_file: bool) -> list[Any]:
    """A row's own text or image, or else what its source names: a file, or a line of a table."""
    path = Path(options.data).expanduser() if is_file else Path("verdicts")
    names = [canonical(x) for x in (options.input_column, *modality.columns) if x is not None]
    own = next((name for name in names if name in records[0]), names[0])
    escaped = path.suffix.lower() in (".csv", ".tsv", ".xlsx")

    def cell(record: Record, column: str) -> Any:
        value = record.get(column)
        quoted = escaped and isinstance(value, str) and value.startswith("'")
        bare = str(value)[1:]
        return bare if quoted and bare.lstrip(" \n").startswith(FORMULA_STARTS) else value

    def located(name: str) -> Path:
        found = (x for x in (Path(name), path.parent / name) if os.path.isfile(x))  # noqa: PTH113
        require(
            file := next(found, None),
            f"The reviewed row {name!r:.200} is no file here. Run this where the rows were "
            "checked or, if they have moved, replace the folder's name in the column 'source'.",
        )
        assert file is not None
        return file

    def from_cells(record: Record) -> Any:
        if record.get("messages") is not None and isinstance(modality, Texts):
            return conversation_of(record["messages"])
        item = modality.from_cell(cell(record, own), path.parent)
        return pair_of(item, cell(record, "text pair")) if "text pair" in record else item

    # A verdict's text only shows a pair or a conversation, whose parts it cannot give back.
    form = getattr(modality, "form", None)
    if form in _PARTS and not any(_PARTS[form] in record for record in records):
        texts = [cell(record, "text") for record in records]
        if all(form_of(text) == form for text in texts):
            return texts
        own = _PARTS[form].replace(" ", "_")
    elif own in records[0] or form in _PARTS:
        return list(map(from_cells, records))
    sources = [cell_text(cell(record, "source")) for record in records]
    require(
        all(source and not source.isdigit() for source in sources),
        "The table has neither the inputs nor the files that they came from. Add the inputs as a "
        f"column {own!r}, or pass the rows themselves.",
    )
    places = [source.rpartition(":")[::2] for source in sources]
    in_tables = {x for x in places if Path(x[0]).suffix.lower() in FILES_OF_ROWS}
    found = {}
    for table in {table for table, _ in in_tables}:
        data = Data(located(table), input_column=options.input_column, labels=False)
        data = replace(data, pair_column=options.pair_column)
        for row in open_data(data, modality).rows():
            if (place := (table, row.source.rpartition(":")[2])) in in_tables:
                found[place] = row.item
    for table, line in in_tables - found.keys():
        raise ShiftguardError(f"{table} has no line {line} any more. Check it again.")
    for place, record in zip(places, records, strict=True):
        digest = cell_text(record.get("digest"))
        if form in _PARTS and isinstance(shown := cell(record, "text"), str) and place in found:
            same = shown.split() == str(found[place]).split()  # a spreadsheet rewrites line breaks
            digest = digest_of(found[place] if same else shown)
        require(
            not (digest and place in found) or digest == digest_of(found[place]),
            f"{':'.join(place)} is no longer the input that was checked. Restore the file, or "
            "name a copy of it in the column 'source'.",
        )
    return [
        found[x] if x in found else located(name) for x, name in zip(places, sources, strict=True)
    ]
