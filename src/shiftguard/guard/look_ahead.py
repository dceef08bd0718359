"""A look at the first rows of the fitting data, which is still read only once."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from shiftguard.core.sizes import bytes_of
from shiftguard.data import Batch, Source
from shiftguard.data.labels import Labels

_SAMPLE = 32
_UNLABELLED_ROWS = 2048  # after which no label is expected
_BYTES, _BYTES_A_ROW = 128 * 2**20, 1024  # of the rows that wait to be read


class LookAhead:
    """`sources` take the place of the given ones. They keep what `batches` has given."""

    def __init__(self, sources: Sequence[Source | None], size: int) -> None:
        forks = [_forked(source, size) if source else (None, iter(())) for source in sources]
        self.sources = [source for source, _ in forks]
        self.batches = chain.from_iterable(ahead for _, ahead in forks)

    def scan(self, first: Batch) -> tuple[list[Any], bool]:
        """Evenly spaced rows from `first` on, and whether there are labels of several classes."""
        labels, taken = Labels(), 0
        rows: list[tuple[Batch, int]] = []
        for batch in chain([first], self.batches):
            rows += ((batch, at) for at in range(len(batch)))
            taken += sum(bytes_of(row.item) + _BYTES_A_ROW for row in batch.rows())
            labels.extend(batch, range(len(batch)))
            classes = len(labels.distinct.keys() - {None})
            if classes > 1 or taken > _BYTES or (not classes and len(rows) >= _UNLABELLED_ROWS):
                break
        return [batch.item(at) for batch, at in rows[:: -(-len(rows) // _SAMPLE)]], classes > 1


def _forked(source: Source, size: int) -> tuple[Source, Iterator[Batch]]:
    """Not by `tee`, which holds on to dozens of batches that both sides have passed."""
    begun: list[tuple[deque[Batch], Iterator[Batch]]] = []

    def ahead() -> Iterator[Batch]:
        begun.append((deque(), source.batches(size)))
        waiting, rest = begun[0]
        for batch in rest:
            waiting.append(batch)
            yield batch

    def batches(wanted: int) -> Iterator[Batch]:
        waiting, rest = begun.pop() if begun else (deque(), source.batches(wanted))
        while waiting:
            yield waiting.popleft()
        yield from rest

    return replace(source, batches=batches), ahead()
