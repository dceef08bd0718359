"""The first rank runs the ordinary code. The others take their share of each pass over data.

Results reach the first rank in the order of the data, so all that follows is as in one process.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import repeat, zip_longest
from pathlib import Path
from typing import NamedTuple

from shiftguard.data import Batch, Source
from shiftguard.distributed.ranks import Ranks
from shiftguard.distributed.shards import Shard, ShardFolder, from_bytes
from shiftguard.distributed.tasks import Extracting, Job, Judging
from shiftguard.distributed.work import Result, Work, in_groups
from shiftguard.errors import ShiftguardError, require
from shiftguard.guard.base import BaseGuard
from shiftguard.guard.extraction import Extracted, SharedSource
from shiftguard.guard.judging import watch
from shiftguard.guard.verdict import Judged
from shiftguard.models import Need

_TURNS = 8  # batches for each rank between two exchanges, which evens out slow ones
_WORTH_KEEPING_SECONDS = 60  # a run that is refused sooner leaves no shards behind
_SEND = "send"
_SAME = "Give every rank the same command, model and files."


class Stop(NamedTuple):
    keep_shards: bool


@dataclass
class Coordinator:
    guard: BaseGuard
    sources: Sequence[Source | None]
    ranks: Ranks
    folder: ShardFolder | None
    resumed_rows: int = 0

    def shared_sources(self) -> list[Source | None]:
        """The sources, for `Guard.fit`."""
        if self.guard.model.precision == "int8":  # which `fit` makes, on this rank alone
            return list(self.sources)
        return [
            x and SharedSource(**vars(x), extract=partial(self._extracted, number))
            for number, x in enumerate(self.sources)
        ]

    def judged(self, logits: bool) -> Iterator[tuple[Batch, Judged]]:
        """The first source's batches with their columns, for a guard without an adapter."""
        guard, task = self.guard, Judging(logits)
        assert guard.adapter is None
        for batch, shard in self._lead(Job(task, 0, guard.fitted.batch_size)):
            yield batch, watch(guard.state, task.result(batch, shard))

    def follow(self) -> Stop:
        """A round is computed before it is asked for, while the first rank is busy."""
        order = self.ranks.broadcast()
        while isinstance(order, Job):
            for results in self._rounds(order):
                if (order := self.ranks.broadcast()) != _SEND:
                    break
                self.ranks.gather(results)
        assert isinstance(order, Stop)
        return order

    def _extracted(self, source: int, needs: Collection[Need], size: int) -> Iterator[Extracted]:
        """The ranks start again, with fewer needs, if the caller drops some on the way."""
        done = 0
        while True:
            task = Extracting(tuple(needs))
            for batch, shard in self._lead(Job(task, source, size, done)):
                done += 1
                yield task.result(batch, shard)
                if task.needs != tuple(needs):
                    break
            else:
                return

    def _work(self, job: Job) -> Work:
        if (source := self.sources[job.source]) is None:
            raise ShiftguardError(f"This rank was not given all the data. {_SAME}")
        return Work(job, self.guard, source, self.folder)

    def _lead(self, job: Job) -> Iterator[tuple[Batch, Shard]]:
        self.ranks.broadcast(job)
        work, size = self._work(job), self.ranks.size
        for turns in in_groups(work.turns(0, size), _TURNS if size > 1 else 1):
            self.ranks.broadcast(_SEND)
            rounds = self.ranks.gather([done for _, done in turns])
            for rank, results in enumerate(rounds):
                require(not isinstance(results, str), f"Rank {rank} failed: {results}")
            for (group, _), results in zip(turns, zip_longest(*rounds), strict=False):
                for rank, (batch, done) in enumerate(zip(group, results, strict=False)):
                    require(
                        rank == 0 or (done and done.fingerprint == work.fingerprint(batch)),
                        f"Rank {rank} has other weights, options or data than rank 0, at "
                        f"{batch.sources[0]}. {_SAME}",
                    )
                    self.resumed_rows += len(batch) * done.reused
                    yield batch, from_bytes(done.blob)

    def _rounds(self, job: Job) -> Iterator[list[Result | None] | str]:
        """It never ends: after its results, or in their place, comes why there are no more."""
        reason = f"Its data is shorter. {_SAME}"
        try:
            turns = self._work(job).turns(self.ranks.rank, self.ranks.size)
            yield from in_groups((done for _, done in turns), _TURNS)
        except ShiftguardError as error:
            reason = str(error)
        yield from repeat(reason)


@contextmanager
def coordinated(
    guard: BaseGuard, sources: Sequence[Source | None], shards: Path | None
) -> Iterator[Coordinator | None]:
    """Gives the first rank its coordinator. The other ranks get None, once their work is over.

    `shards` is emptied when the block succeeds, so the block should write the results too.
    """
    started, folder = time.monotonic(), ShardFolder(shards) if shards else None
    coordinator = Coordinator(guard, sources, Ranks(guard.model.device), folder)

    def finish(stop: Stop) -> None:
        if coordinator.ranks.rank == 0 and coordinator.ranks.connected:
            coordinator.ranks.broadcast(stop)
        coordinator.ranks.close()
        if folder and not stop.keep_shards:
            folder.clear()

    if coordinator.ranks.rank > 0:
        finish(coordinator.follow())
        yield None
        return
    try:
        yield coordinator
    except ShiftguardError:
        brief = time.monotonic() - started < _WORTH_KEEPING_SECONDS
        finish(Stop(not (brief and coordinator.ranks.connected and folder and folder.was_empty)))
        raise
    finish(Stop(keep_shards=False))
