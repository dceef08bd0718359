"""A seeded sample of labelled rows, drawn in one pass and in bounded memory."""

import heapq
import random
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from shiftguard.core import progress
from shiftguard.data import Batch, Source
from shiftguard.data.batch import Row
from shiftguard.data.labels import UNLABELLED, Labels
from shiftguard.errors import require
from shiftguard.models import TappedModel

_STEP = 64
_ROWS_IN_A_RUN = 16  # with fewer rows of each class, sorting them would hardly skew a batch


@dataclass(frozen=True)
class Sample:
    """A row is known by its position in the data."""

    name: str
    rows: dict[int, Row]
    digests: dict[int, int]  # equal for rows that the model cannot tell apart
    labels: Labels  # of every position
    shuffled: list[int]  # random rows
    whole_classes: list[int]  # the rows of a few random classes, if they were asked for

    def source(self, positions: Sequence[int]) -> Source:
        return Source.of_rows(
            self.name, len(positions), lambda: map(self.rows.__getitem__, positions)
        )

    def without(self, positions: Collection[int]) -> "Sample":
        shuffled, whole = (
            [at for at in x if at not in positions] for x in (self.shuffled, self.whole_classes)
        )
        rows = {at: self.rows[at] for at in (*shuffled, *whole)}
        return replace(self, rows=rows, shuffled=shuffled, whole_classes=whole)

    def first(self, rows: int) -> "Sample":
        return replace(self, shuffled=self.shuffled[:rows]).without(())  # frees the other rows

    def by_class(self) -> list[list[int]]:
        """The sample's rows, or those of fewer classes where it has only a few of each."""
        codes = self.labels.codes
        thin = len(self.shuffled) < _ROWS_IN_A_RUN * len({codes[at] for at in self.shuffled})
        classes = defaultdict(list)
        for at in (thin and self.whole_classes) or self.shuffled:
            classes[codes[at]].append(at)
        return list(classes.values())

    def indices(self, model: TappedModel) -> Tensor:
        """Each position's index into the model's classes."""
        assert model.classes is not None
        if not model.probe:
            return self.labels.indices(model.classes)
        indices = self.labels.own_indices(model.classes)
        for at in (*self.shuffled, *self.whole_classes):
            label = self.rows[at].label_name or self.rows[at].label
            require(
                indices[at] != UNLABELLED,
                f"{self.name} has the label {label!r}, which the probe's data lacks. "
                "Pass held_out= (--held-out) with rows of every class.",
            )
        return indices


def draw(
    model: TappedModel, source: Source, count: int, seed: int, labelled: bool, of_classes: int = 0
) -> Sample:
    """`count` random rows, and `of_classes` rows of whole classes. Unusable ones are left out."""
    labels, keys = Labels(), random.Random(seed)
    class_keys: dict[int, float] = defaultdict(random.Random(f"classes {seed}").random)
    shuffled: list[tuple[Any, int, Row]] = []
    whole_classes: list[tuple[Any, int, Row]] = []
    with progress.task(f"Reading {source.name}", source.size) as advance:
        for batch in source.batches(_STEP):
            start = len(labels.codes)
            named = batch if labelled else Batch(batch.items, batch.sources)
            labels.extend(named, range(len(batch)))
            for at, row in enumerate(batch.rows(), start):
                key, code = keys.random(), labels.codes[at]
                if not labelled or code != labels.distinct.get(None):
                    _keep_largest(shuffled, count, (key, at, row))
                    _keep_largest(whole_classes, of_classes, ((class_keys[code], key), at, row))
            advance(len(batch))
    require(labels.codes, f"There are no rows in {source.name}. Check the data.")
    require(
        shuffled,
        f"Accuracy needs labels, and {source.name} has none. Use a subfolder for each class, a "
        "label or label_name column, or an (inputs, labels) tuple.",
    )
    rows = {at: row for _, at, row in (*shuffled, *whole_classes)}
    orders = ([at for _, at, _ in sorted(heap, reverse=True)] for heap in (shuffled, whole_classes))
    digests = _digests(model, source.name, rows)
    return Sample(source.name, rows, digests, labels, *orders).without(rows.keys() - digests)


def _keep_largest(heap: list[Any], size: int, entry: Any) -> None:
    (heapq.heappush if len(heap) < size else heapq.heappushpop)(heap, entry)


def _digests(model: TappedModel, name: str, rows: Mapping[int, Row]) -> dict[int, int]:
    """Of the usable rows."""
    digests: dict[int, int] = {}
    problems, positions = [], list(rows)
    for start in range(0, len(rows), _STEP):
        some = positions[start : start + _STEP]
        inputs, found = model.modality.prepare([rows[at].item for at in some])
        errors = dict(zip(some, found, strict=True))
        problems += [f"{rows[at].source}: {error}" for at, error in errors.items() if error]
        if inputs is not None:
            model.trace(inputs)
            hashes = inputs.digests().tolist()
            digests.update(zip((at for at in some if not errors[at]), hashes, strict=True))
    if problems:
        require(digests, f"No row of {name} is usable. The first is {problems[0]}.")
        message = f"Left out {len(problems)} unusable rows. The first is {problems[0]}."
        warnings.warn(message, stacklevel=4)
    return digests
