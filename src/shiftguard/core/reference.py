"""The normal data that methods are fitted on, and the statistics that they share."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core.head import Head, Separation
from shiftguard.core.signals import Signals
from shiftguard.core.stats.moments import Moments, moments, moments_in_span
from shiftguard.core.stats.precision import on_host
from shiftguard.core.stats.sampling import permutation
from shiftguard.core.store import SignalStore
from shiftguard.errors import UnsoundError

T = TypeVar("T")
Classless = Literal["alike", "varied"]  # as parts under one camera are, or as photos are
_SAMPLE_VALUES = 2**25


@dataclass(frozen=True, eq=False)
class Reference:
    """A view of some rows of a store. It loads a chunk at a time."""

    store: SignalStore
    rows: Tensor  # [n]: positions in the store, ascending
    labels: Tensor  # [n]: the user's, or else the model's predictions, or else 0
    held_out: Tensor  # [n]: false for rows that the model may have been trained on
    head: Head | None = None
    probed: bool = False  # the head is a probe, learnt from these rows
    outliers: "Reference | None" = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    classless: Classless | None = None  # for images without classes, whose patches were gathered
    _shared: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls, signals: Signals, labels: Tensor | None = None, head: Head | None = None
    ) -> "Reference":
        """From signals that are already in memory."""
        store, rows = SignalStore(), torch.arange(len(signals))
        for start in range(0, len(signals), 4096):
            store.append(signals[start : start + 4096])
        if labels is None:
            labels = torch.zeros_like(rows) if signals.logits is None else signals.z.argmax(1)
        return cls(store, rows, labels.cpu(), rows >= 0, head, device=signals.features.device)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def classes(self) -> int:
        """One more than the largest label that can occur."""
        if self.head:
            return self.head.classes
        logits = self.first.logits
        return int(self.labels.max()) + 1 if logits is None else logits.shape[1]

    @property
    def first(self) -> Signals:
        """One row, which shows the shapes and the precision."""
        return self.shared(_first_row)

    def linear_head(self) -> Head:
        if self.head is None:
            raise UnsoundError("This method needs a linear head, and the model has none.")
        return self.head

    def chunks(self) -> Iterator[tuple[Signals, Tensor]]:
        """Signals with their labels, on the model's device."""
        start = 0
        for stored in self.store.chunks(self.rows):
            signals = stored.to(self.device)
            if self.head and signals.logits is None:
                signals = replace(signals, logits=self.head(signals.features))
            yield signals, self.labels[start : start + len(signals)].to(self.device)
            start += len(signals)

    def map(self, function: Callable[[Signals], Tensor]) -> Tensor:
        """A result for every row, such as a detector's score."""
        return torch.cat([function(signals) for signals, _ in self.chunks()])

    def signals(self) -> Signals:
        """All rows at once: take a `sample` first."""
        return Signals.concatenate([signals for signals, _ in self.chunks()])

    def __getitem__(self, chosen: Tensor) -> "Reference":
        """The rows of a mask, or those with these ascending indices."""
        rows, labels, held_out = self.rows[chosen], self.labels[chosen], self.held_out[chosen]
        return replace(self, rows=rows, labels=labels, held_out=held_out)

    def shuffled(self, seed: int = 0) -> Tensor:
        return permutation(len(self), seed)

    def sample(self, rows: int | None = None) -> "Reference":
        """A seeded sample of at most `rows` rows, or of as many as 128 MB of features hold."""
        rows = rows or _SAMPLE_VALUES // self.first.features.shape[1]
        return self if len(self) <= rows else self[self.shuffled()[:rows].sort().values]

    def balanced(self, rows: int) -> "Reference":
        """A seeded sample in which the classes take turns, so that it loses no rare one."""
        order = self.shuffled()
        ordered, by_class = self.labels[order].sort(stable=True)
        turn = torch.arange(len(order)) - torch.searchsorted(ordered, ordered)
        return self[order[by_class][turn.argsort(stable=True)[:rows]].sort().values]

    def shared(self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """`compute(self, *arguments)`, done once for all the methods that ask for it."""
        key = (compute, *arguments)
        if key not in self._shared:
            self._shared[key] = compute(self, *arguments)
        result: T = self._shared[key]
        return result

    def mean(self) -> Tensor:
        """The mean feature, in the signals' precision."""
        return self.shared(_mean)

    def separation(self) -> Separation:
        return self.shared(_separation)

    def moments(self, normalise: bool = False) -> Moments:
        return self.shared(_moments, normalise)


def _first_row(data: Reference) -> Signals:
    return data[torch.arange(1)].signals()


def _mean(data: Reference) -> Tensor:
    sums = data.map(lambda signals: signals.features.sum(0, keepdim=True))
    return (on_host(sums).sum(0) / len(data)).to(sums)


def _separation(data: Reference) -> Separation:
    return Separation.of(data.linear_head())


def _moments(data: Reference, normalise: bool) -> Moments:
    chunks = (
        (F.normalize(signals.features, dim=1) if normalise else signals.features, labels)
        for signals, labels in data.chunks()
    )
    if 2 * len(data) <= data.first.features.shape[1]:
        return moments_in_span(torch.cat([x.cpu() for x, _ in chunks]), data.labels, data.classes)
    return moments(chunks, data.classes)
