"""What a review gathers beside the verdicts, in memory that does not grow with their inputs."""

import heapq
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core.sizes import bytes_of
from shiftguard.core.stats.sampling import permutation
from shiftguard.data import Batch
from shiftguard.feedback.accuracy import Accuracy, AccuracyTally
from shiftguard.feedback.clusters import NONE, Clusters
from shiftguard.feedback.space import nearest
from shiftguard.guard.base import BaseGuard
from shiftguard.guard.verdict import Judged, Verdict

NEIGHBOURS = 3
_CLUSTERED_ROWS = 1500
_SAMPLED_INPUTS, _SAMPLED_BYTES = 1000, 128 * 2**20
_BLOCK = 1024


class Sampled(NamedTuple):
    key: float  # random; the highest are kept
    flag: int  # its place among the flagged rows
    source: str
    item: Any
    explanation: Any
    heatmap: Any


class Findings:
    """`add` each batch that `guard` has judged, and then ask. Flagged rows wait on disk."""

    def __init__(self, guard: BaseGuard, clustered: bool) -> None:
        model, fitted = guard.model, guard.fitted
        more = ("top", "point") if clustered and fitted.detector else ("top",)
        self.guard = guard.with_stream(guard.state)
        self.guard.fitted = replace(fitted, more_columns=more)
        learnt = model.has_learnt_classes
        self._accuracy = AccuracyTally(learnt, bool(fitted.detector), fitted.estimator)
        self.rows, self.adapted = 0, False
        self.sample: list[Sampled] = []
        self._sample_bytes, self._random = 0, torch.Generator().manual_seed(0)
        self._flagged: list[tuple[int, int, float]] = []
        self._points, self._width = tempfile.SpooledTemporaryFile(2**24), 0  # noqa: SIM115
        weakref.finalize(self, self._points.close)

    def add(self, batch: Batch, judged: Judged) -> Judged:
        """Returns what a verdict needs of it."""
        columns = judged.columns
        if columns:
            rows = torch.tensor(judged.ran).nonzero()[:, 0]
            if not (usable := columns["judged"]).all():
                rows, columns = rows[usable], {name: x[usable] for name, x in columns.items()}
            if "label" in columns:
                self._accuracy.add(batch, rows.tolist(), columns)
            if "point" in columns and (flagged := columns["unknown"]).any():
                self._add_flagged(batch, judged, rows[flagged], columns, flagged)
        self.rows += len(batch)
        self.adapted |= not self.guard.state.keeps_promise
        names = self.guard.fitted.column_names(self.guard.model)
        return replace(judged, columns={k: x for k, x in judged.columns.items() if k in names})

    def verdict(self, batches: list[Judged], logits: bool = True) -> Verdict:
        guard = self.guard
        names = [x for x in guard.fitted.column_names(guard.model) if logits or x != "logits"]
        return Verdict.of(batches, names, guard.classes)

    def _add_flagged(
        self,
        batch: Batch,
        judged: Judged,
        rows: Tensor,
        columns: dict[str, Tensor],
        flagged: Tensor,
    ) -> None:
        points, first = columns["point"][flagged], len(self._flagged)
        self._points.write(points.numpy().tobytes())
        self._width = points.shape[1]
        labels = columns["label"][flagged].tolist() if "label" in columns else [NONE] * len(rows)
        p_values = columns["p_value"][flagged].tolist()
        self._flagged += zip((self.rows + rows).tolist(), labels, p_values, strict=True)
        heatmaps = columns["heatmap"][flagged] if "heatmap" in columns else None
        keys = torch.rand(len(rows), generator=self._random).tolist()
        for flag, (row, key) in enumerate(zip(rows.tolist(), keys, strict=True), first):
            if len(self.sample) < _SAMPLED_INPUTS or key > self.sample[0].key:
                why, item = judged.explanations and judged.explanations[row], batch.item(row)
                heat = None if heatmaps is None else heatmaps[flag - first].numpy().copy()
                sampled = Sampled(key, flag, batch.sources[row], item, why, heat)
                heapq.heappush(self.sample, sampled)
                self._sample_bytes += bytes_of(item)
            while len(self.sample) > _SAMPLED_INPUTS or self._sample_bytes > _SAMPLED_BYTES:
                self._sample_bytes -= bytes_of(heapq.heappop(self.sample).item)

    @cached_property
    def accuracy(self) -> Accuracy | None:
        """None for a model without classes."""
        if "label" not in self.guard.model.answers:
            return None
        obstacle = "there are no labels, and an adapter has changed the model's confidence"
        guard = self.guard
        unknowns = guard.drift is not None and guard.drift.kind == "unknowns"
        return self._accuracy.result(
            guard.classes or (),
            obstacle if self.adapted else None,
            guard.p_threshold if unknowns else None,
        )

    @cached_property
    def flagged(self) -> tuple[Tensor, Tensor, Tensor]:
        """The position, the label and the p-value of each flagged row that could be judged."""
        rows = torch.tensor(self._flagged, dtype=torch.float64).view(-1, 3)
        return rows[:, 0].long(), rows[:, 1].long(), rows[:, 2]

    @cached_property
    def clusters(self) -> Tensor:
        """Of each flagged row. Cluster 0 is the largest."""
        if not self._flagged:
            return torch.zeros(0, dtype=torch.int64)
        order = permutation(len(self._flagged))
        clusters = Clusters.fit(self.points(order[:_CLUSTERED_ROWS].sort().values.tolist()))
        return Clusters.by_size(torch.cat(list(map(clusters, self._blocks()))))

    def cluster_column(self) -> Tensor:
        """Of every row."""
        return torch.full((self.rows,), NONE).index_put_((self.flagged[0],), self.clusters)

    def points(self, flags: list[int]) -> Tensor:
        return torch.cat([self._read(flag, 1) for flag in flags])

    def neighbours(self, flags: list[int] | None = None) -> list[list[int]]:
        """For these flagged rows or all, the nearest rows of `Retained.known`."""
        retained = self.guard.fitted.retained
        if retained is None or not self._flagged:
            return [[] for _ in (self._flagged if flags is None else flags)]
        known = torch.cat([rows.points() for rows, _ in retained.known()])
        blocks = self._blocks() if flags is None else [self.points(flags)]
        return [row for x in blocks for row in nearest(x, known, NEIGHBOURS)[1].tolist()]

    def _blocks(self) -> Iterator[Tensor]:
        return (self._read(first, _BLOCK) for first in range(0, len(self._flagged), _BLOCK))

    def _read(self, first: int, rows: int) -> Tensor:
        self._points.seek(2 * self._width * first)
        blob = bytearray(self._points.read(2 * self._width * rows))
        points = torch.frombuffer(blob, dtype=torch.float16).view(-1, self._width)
        return F.normalize(points.float(), dim=1)
