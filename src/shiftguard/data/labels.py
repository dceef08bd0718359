"""Matching the user's labels to a model's classes, by name or index and never by sort order."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from shiftguard.data.batch import Batch
from shiftguard.data.columns import canonical
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities.image.imagenet import imagenet_classes

UNLABELLED = -1
OTHER_CLASS = -2
_ADVICE = (
    'To learn these classes, pass head="probe" (--head probe). To ignore the labels, pass '
    "sg.Data(..., labels=False) (--no-labels)."
)


class Label(NamedTuple):
    number: int | None
    name: str | None

    def __str__(self) -> str:
        return self.name or str(self.number)


@dataclass
class Labels:
    """The labels of many rows, as codes into the few distinct ones."""

    distinct: dict[Label | None, int] = field(default_factory=dict)
    codes: list[int] = field(default_factory=list)

    def extend(self, batch: Batch, rows: Iterable[int]) -> None:
        for row in rows:
            label = _parse(
                None if batch.labels is None else _scalar(batch.labels[row]),
                None if batch.label_names is None else _scalar(batch.label_names[row]),
            )
            self.codes.append(self.distinct.setdefault(label, len(self.distinct)))

    def present(self, rows: Tensor | None = None) -> list[Label]:
        used = set(self.codes if rows is None else np.array(self.codes)[rows.numpy()].tolist())
        return [label for label, code in self.distinct.items() if label and code in used]

    def indices(self, classes: Sequence[str]) -> Tensor:
        """Each row's index into a model's own classes."""
        labels, lookup = self.present(), _lookup(tuple(classes))
        matches = {label: lookup.get(canonical(label.name), ()) for label in labels if label.name}
        if all(len(found) == 1 for found in matches.values()):
            index = {x: matches[x][0] if x.name else x.number for x in labels}
        else:
            index = {label: label.number for label in labels}
        for label, number in index.items():
            if number is None and len(found := matches[label]) != 1:
                raise ShiftguardError(
                    f"The label {label.name!r} matches {len(found) or 'none'} of the model's "
                    f"classes ({'; '.join(classes[:3])}; ...). Use the model's names or indices. "
                    + _ADVICE
                )
            require(
                number is None or 0 <= number < len(classes),
                f"The label {number} is not one of the model's {len(classes)} classes. {_ADVICE}",
            )
        by_name = {label: found[0] for label, found in matches.items() if len(found) == 1}
        return self._decode(by_name | {k: v for k, v in index.items() if v is not None})

    def own_classes(self, rows: Tensor) -> list[str]:
        """The classes that `rows` name, in the order of their numbers where they have any."""
        ordered = sorted(self.present(rows), key=lambda x: (x.number is None, x.number, str(x)))
        first_spelling = {canonical(label): str(label) for label in reversed(ordered)}
        return list(dict.fromkeys(first_spelling[canonical(label)] for label in ordered))

    def own_indices(self, classes: Sequence[str]) -> Tensor:
        """Each row's index into `own_classes`; a row of any other class counts as unlabelled."""
        index = {canonical(name): number for number, name in enumerate(classes)}
        return self._decode({x: index.get(canonical(x), UNLABELLED) for x in self.present()})

    def as_far_as_known(
        self, classes: Sequence[str], learnt: bool, answers: Tensor, rows: Tensor
    ) -> Tensor | None:
        """Each code's index into `classes`, or OTHER_CLASS. None if the labels are not theirs.

        A probe that was `learnt` knows its classes by name alone. `rows` rows have each code, and
        got the `answers`.
        """
        labels, lookup = self.present(), _lookup(tuple(classes))
        by_name = {x: lookup.get(canonical(x), ()) for x in labels}
        index = {x: found[0] if len(found) == 1 else OTHER_CLASS for x, found in by_name.items()}
        named = self._decode(index)
        if learnt or any(x.number is None for x in labels) or not labels:
            return named if (named >= 0).any() else None
        numbers = {x: x.number or 0 for x in labels}
        numbered = self._decode(
            {x: n if 0 <= n < len(classes) else OTHER_CLASS for x, n in numbers.items()}
        )
        if all(x.name and index[x] >= 0 for x in labels):
            return named
        # Numbers with names of their own may index another list of classes.
        foreign = any(x.name and not x.name.isdigit() for x in labels) and not classes[0].isdigit()
        hits, total = int(rows[numbered == answers].sum()), int(rows.sum())
        if not foreign or _beats_chance(hits, total, len(classes)):
            return numbered if (numbered >= 0).any() else None
        return named if (named >= 0).any() else None

    def _decode(self, index: dict[Label, int]) -> Tensor:
        table = [index[label] if label else UNLABELLED for label in self.distinct]
        return torch.from_numpy(np.array(table, dtype=np.int64)[self.codes])


def require_better_than_chance(labels: Tensor, predictions: Tensor, classes: int) -> None:
    """Labels that index some other list of classes show as a model that only guesses."""
    labelled = labels != UNLABELLED
    rows, hits = int(labelled.sum()), int((labels == predictions).sum())
    if rows == 0 or hits / rows > (1 + 1 / classes) / 2:
        return
    require(
        _beats_chance(hits, rows, classes),
        f"The model gets {hits} of {rows} labels right, which is no better than chance, so the "
        f"labels are probably not its classes. {_ADVICE}",
    )


def _beats_chance(hits: int, rows: int, classes: int) -> bool:
    return hits > 0 and bool(scipy.special.bdtrc(hits - 1, rows, 1 / classes) < 0.01)


def _scalar(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    require(
        not isinstance(value, list | tuple | dict),
        "A label must be one index or name, not several values. To ignore the labels, pass "
        "sg.Data(..., labels=False) (--no-labels).",
    )
    return value if isinstance(value, str | int | float) else None


@lru_cache(maxsize=2**16, typed=True)
def _parse(label: str | float | None, name: str | float | None) -> Label | None:
    text, name = ("" if x is None or x != x else str(x).strip() for x in (label, name))
    try:
        number = float(label if isinstance(label, bool) else text.replace("_", " "))
    except ValueError:
        number = float("nan")
    if not number.is_integer():
        return Label(None, name or text) if name or text else None
    if number == UNLABELLED:
        return None
    # A folder called "3" may be the class named "3", wherever that stands in the model's list.
    return Label(int(number), name or (str(int(number)) if isinstance(label, str) else None))


@lru_cache(maxsize=8)
def _lookup(classes: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    """The classes that each spelling may mean. A whole name outranks a synonym in another."""
    whole, synonyms = defaultdict(list), defaultdict(set)
    for index, name in enumerate(classes):
        whole[canonical(name)].append(index)
        for synonym in name.split(","):
            synonyms[canonical(synonym)].add(index)
    for index, aliases in enumerate(_imagenet_aliases(classes)):
        for alias in aliases:
            synonyms[canonical(alias)].add(index)
    return {name: tuple(indices) for name, indices in {**synonyms, **whole}.items()}


def _imagenet_aliases(classes: Sequence[str]) -> list[list[str]]:
    """WordNet ids and synonyms, if these are the classes of an ImageNet model."""
    known = imagenet_classes(len(classes))
    same = sum(
        canonical(name.split(",")[0]) == canonical(description.split(",")[0])
        for name, description in zip(classes, known.values(), strict=False)
    )
    if same < 0.9 * len(classes):
        return []
    return [[wordnet_id, text, *text.split(",")] for wordnet_id, text in known.items()]
