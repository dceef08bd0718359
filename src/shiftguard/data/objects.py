"""Data that is already in Python: tensors, lists, datasets and loaders."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from shiftguard.data.batch import Batch, Row, Source
from shiftguard.data.columns import Columns
from shiftguard.errors import require
from shiftguard.modalities.base import as_tensor

_NAME = "the data"
_FIELDS = {"label": "labels", "label_name": "label_names", "group": "groups"}


def open_object(data: Any, columns: Columns) -> Source:
    if isinstance(data, DataLoader):
        return _open_loader(data, columns)
    if isinstance(data, Image.Image):
        return open_object([data], columns)
    if _is_numeric(data):
        columns.require_no_group("A tensor")
        return _open_tensors(data)
    if _is_instance(data, "pandas", "DataFrame"):
        data = {name: data[name].tolist() for name in data.columns}
    if isinstance(data, Mapping):
        return _open_columns(data, columns)
    require(
        isinstance(data, Iterable | Dataset) and not isinstance(data, bytes),
        f"A {type(data).__name__} is not data that shiftguard can read. Pass a path, a list, a "
        "tensor, an (inputs, labels) tuple, a Dataset or a DataLoader.",
    )
    names = _class_names(data, columns)
    size = len(data) if isinstance(data, Sized) else None
    by_index = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if _is_instance(data, "datasets", "Dataset"):
        data = _undecoded(data)

    def rows() -> Iterator[Row]:
        items = map(data.__getitem__, range(size)) if by_index and size is not None else data
        for number, item in enumerate(items):
            row = _row(item, str(number), columns)
            yield row._replace(label_name=row.label_name or _name_of(row.label, names))

    return Source.of_rows(_NAME, size, rows)


def as_list(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _is_numeric(data: object) -> bool:
    return isinstance(data, Tensor) or (isinstance(data, np.ndarray) and data.dtype.kind in "fiub")


def _is_instance(data: object, library: str, kind: str) -> bool:
    """Without importing a library that the user has not."""
    return isinstance(data, getattr(sys.modules.get(library), kind, ()))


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


def _open_columns(data: Mapping[str, Any], columns: Columns) -> Source:
    keywords = not (columns.input or columns.has_input(data))
    found = columns.find(data, "The table", keywords)
    others = {name: x for name, x in data.items() if name not in found.values()}
    if keywords and not (others and all(map(_is_numeric, others.values()))):
        columns.find(data, "The table")
    used = {name: data[name] for name in found.values()}
    inputs = others if keywords else data[found["item"]]
    lengths = {*map(len, used.values()), *([len(next(iter(others.values())))] if keywords else [])}
    require(len(lengths) == 1, "The table's columns differ in length.")
    if keywords or _is_numeric(inputs):
        beside = {_FIELDS[x]: as_list(data[name]) for x, name in found.items() if x != "item"}
        return _open_tensors(inputs, **beside)
    records = [dict(zip(used, row, strict=True)) for row in zip(*used.values(), strict=True)]
    return open_object(records, columns)


def _row(item: Any, source: str, columns: Columns) -> Row:
    if isinstance(item, tuple) and len(item) >= 2:
        return _row(item[0], source, columns)._replace(label=item[1])
    if isinstance(item, tuple) and item:
        return _row(item[0], source, columns)
    if isinstance(item, Mapping):
        if not columns.has_input(item) and ("input_ids" in item or "pixel_values" in item):
            found = columns.find(item, "The data", keywords=True)
            tensors = {k: v for k, v in item.items() if k not in found.values() and np.ndim(v)}
            return Row(tensors, source, **{field: item[name] for field, name in found.items()})
        return columns.row(item, columns.find(item, "The data"), source, Path())
    columns.require_no_group("The data")
    is_path = isinstance(item, Path) or (isinstance(item, str) and columns.modality.reads_files)
    return Row(item, str(item) if is_path else source)


def _open_loader(loader: DataLoader[Any], columns: Columns) -> Source:
    """A loader's own batches are kept."""
    names = _class_names(loader.dataset, columns)

    def batches(batch_size: int) -> Iterator[Batch]:
        seen = 0
        for loaded in loader:
            collated = isinstance(loaded, list | tuple) and isinstance(
                loaded[0], Tensor | Mapping | list | tuple
            )
            inputs, *labels = loaded if collated else (loaded,)
            for batch in open_object(inputs, columns).batches(sys.maxsize):
                sources = list(map(str, range(seen, seen := seen + len(batch))))
                batch = replace(batch, sources=sources)
                if labels:
                    indices = as_list(labels[0])
                    label_names = [_name_of(index, names) for index in indices]
                    batch = replace(batch, labels=indices, label_names=label_names)
                yield batch

    whole = isinstance(loader.sampler, Sized) and loader.batch_size and not loader.drop_last
    return Source(_NAME, len(loader.sampler) if whole else None, batches)  # type: ignore[arg-type]


def _class_names(dataset: Any, columns: Columns) -> list[str] | None:
    """The names behind a torchvision or Hugging Face dataset's integer labels."""
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        return getattr(features.get(columns.label or "label"), "names", None)
    classes = getattr(dataset, "classes", None)
    return classes if isinstance(classes, list) else None


def _name_of(label: Any, names: list[str] | None) -> str | None:
    known = names and isinstance(label, int) and 0 <= label < len(names)
    return names[label] if names and known else None


def _undecoded(dataset: Any) -> Any:
    """Leaves decoding to us, so that a damaged image is one bad row."""
    image = sys.modules["datasets"].Image
    for name, feature in dataset.features.items():
        if isinstance(feature, image) and dataset.format["type"] is None:
            dataset = dataset.cast_column(name, image(decode=False))
    return dataset
