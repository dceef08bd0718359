"""The names behind a dataset's integer labels."""

import warnings
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from shiftguard.data.batch import Row
from shiftguard.data.columns import Columns, canonical

Names = list[Any] | None


def named(row: Row, names: Names) -> Row:
    return row if row.label_name else row._replace(label_name=name_of(row.label, names))


def name_of(label: Any, names: Names) -> str | None:
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    if not (names and isinstance(label, int) and 0 <= label < len(names)):
        return None
    name = names[label]  # torchvision's ImageNet and Imagenette list synonyms
    return ", ".join(name) if isinstance(name, tuple) else str(name)


def names_at(dataset: Any, index: int, columns: Columns) -> Names:
    """Of one row, since datasets that were joined may each number their own classes."""
    if isinstance(dataset, Subset):
        inner = names_at(dataset.dataset, int(dataset.indices[index]), columns)
        return _own_names(dataset, columns) or inner
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index := index % len(dataset))
        start = dataset.cumulative_sizes[part - 1] if part else 0
        inner = names_at(dataset.datasets[part], index - start, columns)
        return _own_names(dataset, columns) or inner
    return _own_names(dataset, columns)


def shared_names(dataset: Any, columns: Columns) -> Names:
    """Of all rows, for a loader that does not say which it has drawn."""
    if (own := _own_names(dataset, columns)) or not isinstance(dataset, Subset | ConcatDataset):
        return own
    parts = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
    first, *others = (shared_names(part, columns) for part in parts)
    if all(names == first for names in others):
        return first
    warnings.warn(
        "The loader joins datasets with different classes, so only its integer labels are used. "
        "To match the classes by name, pass its dataset.",
        stacklevel=2,
    )
    return None


def _own_names(dataset: Any, columns: Columns) -> Names:
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        wanted = [canonical(columns.label)] if columns.label else ["label", "labels"]
        found = (x for name, x in features.items() if canonical(name) in wanted)
        return getattr(next(found, None), "names", None)
    if getattr(dataset, "target_transform", None):  # its labels no longer index its classes
        return None
    classes = getattr(dataset, "classes", None)
    return classes if isinstance(classes, list) else None
