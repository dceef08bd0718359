"""A summary of a stream of verdicts, in constant memory."""

import copy
import heapq
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shiftguard.guard.verdict import Verdict

KEPT_ROWS = 24


class Outlier(NamedTuple):
    score: float
    position: int  # in the stream, from 0
    source: str
    text: str | None
    label_name: str | None
    p_value: float
    unknown: bool
    explanation: Any
    heatmap: Any = None


@dataclass
class Tally:
    rows: int = 0
    unknown: int = 0
    uncalibrated: int = 0
    errors: int = 0
    first_error: str | None = None
    predicted: Counter[int] = field(default_factory=Counter)
    _top: list[Outlier] = field(default_factory=list)

    def add(self, verdict: Verdict) -> None:
        failed = [row for row, error in enumerate(verdict.error) if error]
        if failed and not self.errors:
            self.first_error = f"{verdict.source[failed[0]]}: {verdict.error[failed[0]]}"
        self.errors += len(failed)
        if verdict.label is not None:
            self.predicted.update(verdict.label[verdict.label >= 0].tolist())
        if verdict.unknown is not None and verdict.calibrated is not None:
            self.unknown += int(verdict.unknown.sum())
            self.uncalibrated += int((~verdict.calibrated).sum()) - len(failed)
            if better := self._outliers(verdict):
                self._top = heapq.nlargest(KEPT_ROWS, self._top + better)
        self.rows += len(verdict)

    def most_unknown(self) -> list[Outlier]:
        """The judged rows with the highest scores, highest first."""
        return self._top

    def _outliers(self, verdict: Verdict) -> list[Outlier]:
        assert verdict.score is not None
        least = self._top[-1].score if len(self._top) == KEPT_ROWS else -math.inf
        rows = [
            x for x in (verdict.score >= least).nonzero()[:, 0].tolist() if not verdict.error[x]
        ]
        if not rows:
            return []
        columns = verdict.columns(heatmap=True)
        columns["position"] = range(self.rows, self.rows + len(verdict))
        fields = [columns.get(name, [None] * len(verdict)) for name in Outlier._fields]
        # A heatmap is copied, or it would keep its whole batch in memory.
        return [Outlier(*(copy.copy(x[row]) for x in fields)) for row in rows]
