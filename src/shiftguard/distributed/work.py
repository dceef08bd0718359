"""One rank's part of a pass over a source: every n-th batch, unless it is on disk already."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import xxhash
from torch import Tensor

from shiftguard.core import plain_tensors
from shiftguard.core.digests import digest
from shiftguard.data import Batch, Source
from shiftguard.data.prefetch import prefetch
from shiftguard.data.prepared import Prepared, prepare
from shiftguard.distributed.shards import Shard, ShardFolder
from shiftguard.distributed.tasks import Task
from shiftguard.guard.fitted import Fitted
from shiftguard.models import TappedModel
from shiftguard.models.record import ModelRecord

T = TypeVar("T")
_TOLERANCE = 1e-4


class Done(NamedTuple):
    outline: str  # of the work, as the rank that did it saw it
    blob: bytes
    reused: bool


@dataclass
class Work:
    """A shard's name covers the weights, the preprocessing, the task and the batch's content.

    A model's code has no digest. So each shard also holds the model's features for the source's
    first rows, and is reused only if the model still gives those.
    """

    task: Task
    model: TappedModel
    fitted: Fitted
    source: Source
    batch_size: int
    skipped: int
    folder: ShardFolder | None

    def __post_init__(self) -> None:
        self.model.require_unchanged()
        with plain_tensors():
            self._witness = self._first_features()
        record = ModelRecord.of(self.model)
        record.name = record.signature = None  # a folder may lie elsewhere on another machine
        self._recipe = digest(version("shiftguard"), record, self.task.depends_on(self.fitted))

    def turns(self, rank: int, ranks: int) -> Iterator[tuple[list[Batch], Done | None]]:
        """A batch for each rank, and the result for our own."""
        groups = in_groups(islice(self.source.batches(self.batch_size), self.skipped, None), ranks)
        begun = ((x, self._begin(x[rank]) if rank < len(x) else None) for x in groups)
        for group, finish in prefetch(begun):
            if finish is None:
                yield group, None
            else:
                yield group, Done(self.outline(group[rank]) if rank else "", *finish())

    def outline(self, batch: Batch) -> str:
        """Equal on ranks that have the same job. It opens no file, so one rank can check all."""
        items = self._describe(batch, lambda path: (path.name, path.stat().st_size))
        return digest(self._recipe, self.source.size, items)

    def _begin(self, batch: Batch) -> Callable[[], tuple[bytes, bool]]:
        """Reads and decodes, ahead of the model. Returns the rest of the work."""
        modality, prepared, key = self.model.modality, None, ""
        if self.folder:
            if modality.user_code:  # code again: what counts is its output
                prepared = prepare(batch, modality)
            output = prepared and (prepared.inputs, prepared.errors)
            key = digest(self._recipe, self._describe(batch, _content), output)
            blob = None if self.folder.was_empty else self.folder.read(key)
            if blob and self._is_of_this_model(blob):
                return lambda: (blob, True)
        decoded = prepared or prepare(batch, modality)
        return lambda: (self._compute(decoded, key), False)

    def _compute(self, prepared: Prepared, key: str) -> bytes:
        with plain_tensors():
            shard = self.task.run(self.model, self.fitted, prepared)
        blob = Shard(shard.tensors | {"witness": self._witness}, shard.notes).to_bytes()
        if self.folder:
            self.folder.write(key, blob)
        return blob

    def _first_features(self) -> Tensor:
        """This also traces the model, on every rank with the rows that one process would use."""
        for batch in self.source.batches(self.batch_size):
            if (inputs := prepare(batch, self.model.modality).inputs) is not None:
                self.model.trace(inputs)
                signals = self.model(inputs[torch.arange(min(2, len(inputs)))])
                return signals.features.cpu().nan_to_num(0, 0, 0)
        return torch.zeros(1)

    def _is_of_this_model(self, blob: bytes) -> bool:
        stored, own = Shard.from_bytes(blob).tensors["witness"], self._witness
        return stored.shape == own.shape and bool((stored - own).norm() <= _TOLERANCE * own.norm())

    def _describe(self, batch: Batch, of_file: Callable[[Path], Any]) -> Any:
        def describe(item: Any) -> Any:
            with suppress(OSError):
                if isinstance(item, Path) and item.is_file():
                    return of_file(item)
            return item.name if isinstance(item, Path) else item

        return list(map(describe, batch.items))


def _content(path: Path) -> tuple[str, str]:
    with path.open("rb") as file:
        return path.name, hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group
