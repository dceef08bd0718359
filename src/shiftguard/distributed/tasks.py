"""The two kinds of work on a batch, and how their results travel as shards."""

from dataclasses import dataclass
from typing import Any

from shiftguard.core.store import flatten, unflatten
from shiftguard.data import Batch
from shiftguard.data.prepared import Prepared
from shiftguard.distributed.shards import Shard
from shiftguard.guard.extraction import Extracted, extract
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.judging import judge
from shiftguard.guard.verdict import Judged
from shiftguard.models import Need, TappedModel


@dataclass(frozen=True)
class Extracting:
    """For `fit`."""

    needs: tuple[Need, ...]

    def depends_on(self, fitted: Fitted) -> Any:
        return self.needs

    def run(self, model: TappedModel, fitted: Fitted, prepared: Prepared) -> Shard:
        done = extract(model, self.needs, prepared)
        if done.signals is None or done.digests is None:
            return Shard({}, {"errors": done.errors})
        return Shard(flatten(done.signals) | {"digests": done.digests}, {"errors": done.errors})

    @staticmethod
    def result(batch: Batch, shard: Shard) -> Extracted:
        digests = shard.tensors.get("digests")
        signals = None if digests is None else unflatten(shard.tensors)
        return Extracted(batch, shard.notes["errors"], signals, digests)


@dataclass(frozen=True)
class Judging:
    """For `check`, up to the drift monitor: that has to see the batches in order."""

    logits: bool

    def depends_on(self, fitted: Fitted) -> Any:
        return self.logits, fitted

    def run(self, model: TappedModel, fitted: Fitted, prepared: Prepared) -> Shard:
        judged = judge(model, fitted, prepared)
        tensors = {name: x for name, x in judged.columns.items() if self.logits or name != "logits"}
        notes = ("errors", "ran", "texts", "explanations")
        return Shard(tensors, {name: getattr(judged, name) for name in notes})

    @staticmethod
    def result(batch: Batch, shard: Shard) -> Judged:
        columns = {name: x for name, x in shard.tensors.items() if name != "witness"}
        return Judged(batch.sources, columns=columns, **shard.notes)


Task = Extracting | Judging
