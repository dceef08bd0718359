"""Data that is already in Python: tensors, lists and datasets."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    Dataset,
    IterableDataset,
)

from shiftguard.data import pairs
from shiftguard.data.batch import Batch, Row, Source
from shiftguard.data.class_names import named, names_at, shared_names
from shiftguard.data.columns import Columns
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities import Images, Texts
from shiftguard.modalities.base import as_tensor
from shiftguard.modalities.text.rows import as_row

_NAME = "the data"
_FIELDS = {"label": "labels", "label_name": "label_names", "group": "groups"}


def open_object(data: Any, columns: Columns) -> Source:
    if (
        isinstance(data, Image.Image)
        or _is_picture(data, columns)
        or pairs.is_one_row(data, columns)
    ):
        return open_object([data], columns)
    if _are_tensors(data, columns):
        columns.require_no_group("A tensor")
        return _open_tensors(data)
    if is_instance(data, "pandas", "DataFrame"):
        require(data.columns.is_unique, "The DataFrame repeats a column's name. Keep one of each.")
        data = {name: _values(column) for name, column in data.items()}
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    if any(is_instance(data, "datasets", x) for x in ("DatasetDict", "IterableDatasetDict")):
        raise ShiftguardError(f"The dataset has the splits {list(data)}. Pass one, as data[name].")
    if isinstance(data, Mapping):
        return _open_columns(data, columns.preferring_pixels(data))
    require(not hasattr(data, "toarray"), "The matrix is sparse. Pass matrix.toarray().")
    require(
        isinstance(data, Iterable | Dataset) and not isinstance(data, bytes),
        f"A {type(data).__name__} is not data that shiftguard can read. Pass a path, a list, a "
        "tensor, an (inputs, labels) tuple, a Dataset or a DataLoader.",
    )
    size = len(data) if isinstance(data, Sized) else None
    by_index = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if is_hub := is_instance(data, "datasets", "Dataset"):
        data = _undecoded(data, columns)
    names = shared_names(data, columns) if is_hub else None  # its features are slow to get

    features = None
    first = data[0] if columns.takes_numbers and size and (is_hub or type(data) is list) else None
    if isinstance(first, Mapping) and not _has_keywords(first, columns):
        layout = columns.preferring_pixels(first).find(first, "The data")
        columns, features = columns.like(layout), layout.feature_names

    def rows() -> Iterator[Row]:
        items = map(data.__getitem__, range(size)) if by_index and size is not None else data
        for number, item in enumerate(pairs.told_apart(items, columns, size is not None)):
            row = _row(item, str(number), columns)
            if row.label is not None:
                row = named(row, names if is_hub else names_at(data, number, columns))
            yield row

    return replace(Source.of_rows(_NAME, size, rows), features=features)


def as_list(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _is_numeric(data: object) -> bool:
    numeric = isinstance(data, np.ndarray) and data.dtype.kind in "fiub"
    return numeric or isinstance(data, Tensor)


def _is_picture(data: object, columns: Columns) -> bool:
    return _is_numeric(data) and columns.modality.needs_decoding(data)


def _are_tensors(data: Any, columns: Columns) -> bool:
    """Rows that the model takes as they are, and no stack of pictures."""
    return _is_numeric(data) and not (data.ndim > 2 and len(data) and _is_picture(data[0], columns))


def is_instance(data: object, library: str, kind: str) -> bool:
    """Without importing a library that the user has not."""
    return isinstance(data, getattr(sys.modules.get(library), kind, ()))


def _values(column: Any) -> Any:
    """Of a pandas column, with None for each of its ways to say that a value is missing."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        return column.to_numpy()
    return column.astype(object).where(column.notna(), None).tolist()


def _open_tensors(data: Any, **beside: list[Any]) -> Source:
    """One tensor, or a mapping of the model's keyword arguments, with a row on the first axis.

    `beside` holds other fields of `Batch`.
    """
    first = next(iter(data.values())) if isinstance(data, Mapping) else data
    require(
        first.ndim > 1 or first.shape == (0,),
        f"A tensor of shape {tuple(first.shape)} has no rows. For one input, pass tensor[None].",
    )

    def batches(batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(first), batch_size):
            rows = slice(start, start + batch_size)
            sources = list(map(str, range(len(first))[rows]))
            if isinstance(data, Mapping):
                items: Any = {name: as_tensor(values[rows]) for name, values in data.items()}
            else:
                items = as_tensor(data[rows])
            yield Batch(items, sources, **{name: x[rows] for name, x in beside.items()})

    return Source(_NAME, len(first), batches, ready=True)


def _open_columns(data: Mapping[Any, Any], columns: Columns) -> Source:
    has_rows = any(_is_numeric(values) and values.ndim > 1 for values in data.values())
    keywords = has_rows and not (columns.input or columns.has_input(data))
    layout = columns.find(data, "The table", keywords)
    used = {name: data[name] for name in layout.used}
    features = {name: data[name] for name in layout.features}
    measured = {name: x for name, x in used.items() if not (keywords and name in features)}
    for name, values in measured.items():
        require(
            isinstance(values, Sized) and not isinstance(values, str),
            f"The column {name!r} is one value. Pass a list with one for each row.",
        )
    lengths = {len(x) for x in (*measured.values(), *list(features.values())[:1])}
    require(len(lengths) == 1, "The table's columns differ in length.")

    inputs: Any = data[layout.fields["item"]] if not features else None
    if keywords:
        for name, values in features.items():
            require(_is_numeric(values), f"{name!r} is not a tensor, so the model cannot take it.")
        inputs = features
    elif features and all(map(_is_numeric, features.values())):
        inputs = np.stack(list(features.values()), axis=1, dtype=np.float64)
    if keywords or (_are_tensors(inputs, columns) and inputs.ndim > 1):
        fields = layout.fields.items()
        beside = {_FIELDS[x]: as_list(data[name]) for x, name in fields if x != "item"}
        source = _open_tensors(inputs, **beside)
        return source if keywords else layout.describing(source)

    def rows() -> Iterator[Row]:
        for number, cells in enumerate(zip(*used.values(), strict=True)):
            yield layout.row(dict(zip(used, cells, strict=True)), str(number), Path())

    return layout.describing(Source.of_rows(_NAME, lengths.pop(), rows))


def _has_keywords(item: Mapping[Any, Any], columns: Columns) -> bool:
    return not columns.has_input(item) and ("input_ids" in item or "pixel_values" in item)


def _row(item: Any, source: str, columns: Columns) -> Row:
    if isinstance(columns.modality, Texts) and pairs.is_composite(item):
        item = as_row(item)
    if isinstance(item, tuple) and item and columns.modality.numeric and isinstance(item[0], Real):
        item = list(item)  # a vector, and no pair
    if isinstance(item, Mapping) and item.keys() == {"bytes", "path"} and not columns.input:
        item = item["bytes"] or item["path"]  # a cell of a Hugging Face image column
    if isinstance(item, tuple) and len(item) >= 2:
        return _row(item[0], source, columns)._replace(label=item[1])
    if isinstance(item, tuple) and item:
        return _row(item[0], source, columns)
    if isinstance(item, Mapping):
        keywords = _has_keywords(item, columns)
        layout = columns.preferring_pixels(item).find(item, "The data", keywords)
        if not keywords:
            return layout.row(item, source, Path())
        tensors = {name: item[name] for name in layout.features if np.ndim(item[name])}
        return Row(tensors, source, **{x: item[name] for x, name in layout.fields.items()})
    columns.require_no_group("The data")
    is_path = isinstance(item, Path) or (isinstance(item, str) and columns.modality.reads_files)
    return Row(item, str(item) if is_path else source)


def _undecoded(dataset: Any, columns: Columns) -> Any:
    """Leaves decoding to us, so that a damaged image is one bad row. Its transform is kept."""
    image, form = sys.modules["datasets"].Image, dataset.format
    images = [name for name, feature in dataset.features.items() if isinstance(feature, image)]
    as_tables = form["type"] in ("pandas", "arrow", "polars")
    if as_tables or (images and isinstance(columns.modality, Images) and form["type"] != "custom"):
        dataset = dataset.with_format(None, form["columns"], form["output_all_columns"])
    for name in images if dataset.format["type"] is None else ():
        dataset = dataset.cast_column(name, image(decode=False))
    return dataset
