"""PyTorch's `DataLoader`."""

import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler, default_collate

from shiftguard.data import pairs
from shiftguard.data.batch import Batch, Source
from shiftguard.data.class_names import name_of, names_at, shared_names
from shiftguard.data.columns import Columns
from shiftguard.data.objects import as_list, is_instance, open_object
from shiftguard.modalities.text.rows import pair_of


def open_loader(loader: DataLoader[Any], columns: Columns) -> Source:
    """A loader's own batches are kept."""
    dataset = loader.dataset
    in_order = isinstance(loader.sampler, SequentialSampler) and loader.batch_size
    by_row = in_order and not is_instance(dataset, "datasets", "Dataset")
    names = None if by_row else shared_names(dataset, columns)

    def batches(batch_size: int) -> Iterator[Batch]:
        seen, uncollated, are_pairs = 0, _leaves_rows(loader), None
        for loaded in loader:
            inputs, *rest = (list(loaded),) if uncollated else _fields(loaded, loader)
            if rest and are_pairs is None:
                are_pairs = pairs.are_pairs_of(inputs, rest[0], columns)
            if rest and are_pairs:
                inputs = list(map(pair_of, inputs, rest.pop(0)))
            for batch in open_object(inputs, columns).batches(sys.maxsize):
                rows = range(seen, seen := seen + len(batch))
                batch = replace(batch, sources=list(map(str, rows)))
                if rest:
                    batch = replace(batch, labels=as_list(rest[0]), label_names=None)
                if batch.labels is not None and not any(batch.label_names or ()):
                    each = (names_at(dataset, row, columns) if by_row else names for row in rows)
                    batch = replace(batch, label_names=list(map(name_of, batch.labels, each)))
                yield batch

    whole = isinstance(loader.sampler, Sized) and loader.batch_size and not loader.drop_last
    return Source("the data", len(loader.sampler) if whole else None, batches)  # type: ignore[arg-type]


def _leaves_rows(loader: DataLoader[Any]) -> bool:
    """Whether it collates as `list` does. Its batches cannot tell two pairs from two columns."""
    if loader.batch_sampler is None or loader.collate_fn is default_collate:
        return False
    rows = [object(), object(), object()]
    try:
        return list(loader.collate_fn(rows.copy())) == rows
    except Exception:  # it looks into its rows
        return False


def _fields(loaded: Any, loader: DataLoader[Any]) -> Sequence[Any]:
    """The inputs of one batch, and then its labels if it has any."""
    if not isinstance(loaded, list | tuple):
        return (loaded,)
    if loader.batch_sampler is None and len(loaded) > 1 and _is_one_label(loaded[1], loaded[0]):
        return [loaded[0]], [loaded[1]]  # `batch_size=None` gives a row at a time
    arrays = len(loaded) == 2 and isinstance(loaded[0], np.ndarray)
    collated = isinstance(loaded[0], Tensor | Mapping | list | tuple) or (
        arrays and loaded[0].ndim > np.ndim(loaded[1]) == 1
    )
    return loaded if collated else (loaded,)


def _is_one_label(label: Any, item: Any) -> bool:
    name = isinstance(label, str) and not isinstance(item, str)
    return name or isinstance(label, Real) or getattr(label, "ndim", None) == 0
