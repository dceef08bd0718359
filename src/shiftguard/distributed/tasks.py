"""The two kinds of work on a batch, and how their results travel as shards."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from shiftguard.data import Batch
from shiftguard.data.store import flatten, unflatten
from shiftguard.distributed.shards import Shard
from shiftguard.extraction import Extracted, extract_with
from shiftguard.models import Head, Need, TappedModel
from shiftguard.models.preprocessing import Prepared
from shiftguard.pipeline import Pipeline
from shiftguard.verdict import Judged


@dataclass(frozen=True)
class Extracting:
    """For `fit`. It carries the probe, which only the first rank learns."""

    needs: tuple[Need, ...]
    probed: bool
    probe: Head | None
    classes: list[str] | None

    @classmethod
    def of(cls, model: TappedModel, needs: tuple[Need, ...]) -> Self:
        probe = model.probe and copy.deepcopy(model.probe).to("cpu")
        return cls(needs, model.probed, probe, model.class_names)

    def model_from(self, model: TappedModel) -> TappedModel:
        probe = self.probe and copy.deepcopy(self.probe).to(model.device)
        return model.with_probe(probe, self.classes) if self.probed else model

    def depends_on(self, pipeline: Pipeline) -> Any:
        return self.needs

    def run(self, model: TappedModel, pipeline: Pipeline, prepared: Prepared) -> Shard:
        done = extract_with(model, self.needs, prepared)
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

    columns: tuple[str, ...]

    def model_from(self, model: TappedModel) -> TappedModel:
        return model

    def depends_on(self, pipeline: Pipeline) -> Any:
        return self.columns, pipeline

    def run(self, model: TappedModel, pipeline: Pipeline, prepared: Prepared) -> Shard:
        judged = pipeline.judge(model, prepared)
        tensors = {name: x for name, x in judged.columns.items() if name in self.columns}
        if judged.observed is not None:
            tensors["observed"] = judged.observed
        notes = {name: getattr(judged, name) for name in ("errors", "texts", "explanations")}
        return Shard(tensors, notes)

    def result(self, batch: Batch, shard: Shard) -> Judged:
        columns = {name: x for name, x in shard.tensors.items() if name in self.columns}
        observed = shard.tensors.get("observed")
        return Judged(batch.sources, columns=columns, observed=observed, **shard.notes)


Task = Extracting | Judging
