"""The orders in which an adapter meets the rows. It sees neither labels nor boundaries."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from shiftguard.data.batch import Row
from shiftguard.evaluation.stress.samples import Sample
from shiftguard.evaluation.stress.shifts import CLEAN
from shiftguard.modalities.base import Shift

STREAMS = ("single", "continual", "mixed", "class-sorted", "one-class", "batch-of-one", "open-set")
SKEWED = ("class-sorted", "one-class")


@dataclass(eq=False)
class Domain:
    """A sample under one shift."""

    name: str
    sample: Sample
    shift: Shift
    labels: Tensor  # of every position in the data; −1 for unknown inputs
    unknown: "Domain | None" = None  # under the same shift

    def entries(self, positions: Sequence[int] | None = None) -> list["Entry"]:
        return [Entry(self, at) for at in positions or self.sample.shuffled]

    def sorted_entries(self) -> list["Entry"]:
        return self.entries([at for rows in self.sample.by_class() for at in rows])


class Entry(NamedTuple):
    domain: Domain
    position: int

    @property
    def row(self) -> Row:
        return self.domain.sample.rows[self.position]

    @property
    def label(self) -> int:
        return int(self.domain.labels[self.position])


@dataclass(frozen=True)
class Scenario:
    """The rows of one stream, in the order and the batches that an adapter gets them in."""

    kind: str
    episodes: list[list[Sequence[Entry]]]  # each a list of batches, for a newly reset adapter

    def entries(self) -> list[Entry]:
        return [entry for episode in self.episodes for batch in episode for entry in batch]


def plan(
    kinds: Sequence[str], domains: Sequence[Domain], batch_size: int, seed: int
) -> Iterator[Scenario]:
    """A domain's own streams come together, so that its shifted rows need not be kept for long."""
    for domain in domains:
        for kind in kinds:
            if kind not in ("continual", "mixed"):
                size = 1 if kind == "batch-of-one" else batch_size
                yield Scenario(kind, [_batches(x, size) for x in _episodes(kind, domain, seed)])
    if "continual" in kinds:
        # Clean data comes last, where it shows what the adapter has forgotten.
        in_turn = sorted(domains, key=lambda domain: domain.name == CLEAN)
        batches = [batch for x in in_turn for batch in _batches(x.entries(), batch_size)]
        yield Scenario("continual", [batches])
    if "mixed" in kinds:
        pooled = [entry for domain in domains for entry in domain.entries()]
        yield Scenario("mixed", [_batches(_shuffled(pooled, seed), batch_size)])


def _episodes(kind: str, domain: Domain, seed: int) -> list[list[Entry]]:
    if kind == "class-sorted":
        return [domain.sorted_entries()]
    if kind == "one-class":
        return [domain.entries(rows) for rows in domain.sample.by_class()]
    if kind == "open-set":
        assert domain.unknown is not None
        return [_shuffled(domain.entries() + domain.unknown.entries(), seed)]
    return [domain.entries()]


def _shuffled(entries: list[Entry], seed: int) -> list[Entry]:
    return random.Random(f"stream {seed}").sample(entries, len(entries))


def _batches(entries: Sequence[Entry], size: int) -> list[Sequence[Entry]]:
    return [entries[start : start + size] for start in range(0, len(entries), size)]
