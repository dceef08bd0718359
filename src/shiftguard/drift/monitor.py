"""The drift monitor: has the stream stopped looking like the calibration data?"""

from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from shiftguard.drift.betting import Array, Bets
from shiftguard.drift.class_mix import HISTORY, mix_distances
from shiftguard.drift.projection import CLASS, SKETCH, STATISTICS
from shiftguard.drift.reference import DriftReference
from shiftguard.parts import HostPart, streaming

Kind = Literal["shift", "unknowns", "class-mix"]
FALSE_ALARM_CHANCE = 0.05
_SLICE = 64
_REPEAT_WINDOW = 8
_CLASS_EFFECTS = 4.0  # how many standard deviations of a bet's class means the class mix explains
_LEAD_TO_RESUME, _LEAD_TO_END = 14.0, 6.0
_WORDS = {
    "shift": "inputs have shifted",
    "unknowns": "unknown inputs have appeared",
    "class-mix": "only the mix of classes has changed, which is no alarm",
}


class DriftMonitor(HostPart, tag="drift-monitor"):
    """On a stream that is exchangeable with the calibration rows, the chance that `alarm` is ever
    raised is at most 5%, however long the stream and however often it is looked at."""

    reference: DriftReference
    bets: Bets

    alarm: bool = streaming(False)  # it stays raised until `reset` or `calibrate`
    ongoing: bool = streaming(False)  # the latest rows are still drifted
    kind: Kind | None = streaming()
    since: int | None = streaming()  # the row at which the drift began, from 0
    rows: int = streaming(0)
    evidence: float = streaming(0.0)  # the alarm is raised at 1
    recent: Tensor | None = streaming()  # the latest observations that counted, with their rows
    last_seen: Tensor | None = streaming()  # and the latest of any kind
    stream_classes: Tensor | None = streaming()

    @classmethod
    def on(cls, reference: DriftReference) -> Self:
        return cls(reference, reference.bets.restarted())

    def update(self, observed: Tensor, rows: int | None = None) -> Tensor:
        """Takes the observations of the next `rows` rows, or of an even sample of them.

        Returns, for each observation, whether it was made under drift.
        """
        rows, values = len(observed) if rows is None else rows, observed.cpu().double().numpy()
        positions = self.rows + np.arange(len(values)) * rows // max(1, len(values))
        drifted = np.zeros(len(values), dtype=bool)
        for start in range(0, len(values), _SLICE):
            some, was_ongoing = slice(start, start + _SLICE), self.ongoing
            counted = self._are_new(values[some]) & np.isfinite(values[some]).all(1)
            if counted.any():
                self._test(values[some][counted], positions[some][counted])
            drifted[some] = was_ongoing
            if self.ongoing and not was_ongoing:
                drifted |= (positions >= (self.since or 0)) & (np.arange(len(values)) < some.stop)
        self.rows += rows
        return torch.from_numpy(drifted)

    def reset(self) -> None:
        super().reset()
        self.bets.reset()

    def status(self) -> dict[str, Any]:
        names = ("alarm", "ongoing", "kind", "since", "rows", "evidence")
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        if not self.alarm:
            return _WORDS[self.kind] if self.kind else f"none in {self.rows:,} rows"
        ended = "" if self.ongoing else "; it has ended"
        return f"alarm: {_WORDS[self.kind or 'shift']}, from about row {self.since:,}{ended}"

    __repr__ = __str__

    def _are_new(self, values: Array) -> Array:
        """A near-copy of one of the last few rows, as in video, is no fresh evidence."""
        blank = np.full((_REPEAT_WINDOW, values.shape[1]), np.nan)
        seen = np.vstack([blank if self.last_seen is None else self.last_seen.numpy(), values])
        self.last_seen = torch.tensor(seen[-_REPEAT_WINDOW:])
        before = sliding_window_view(seen[:-1], _REPEAT_WINDOW, 0)  # [rows, columns, window]
        apart = (before - values[:, :, None]) ** 2
        limit = self.reference.repeat_distances[bool(values[:, SKETCH].any())]
        near = apart[:, STATISTICS][:, 2:].sum(1) < limit
        # Heavy corruption makes the features of different images alike, but not their layout.
        new: Array = ~(near & (apart[:, SKETCH].sum(1) < 0.5)).any(1)
        return new

    def _test(self, values: Array, positions: Array) -> None:
        recent = np.column_stack([values, positions])
        recent = recent if self.recent is None else np.vstack([self.recent.numpy(), recent])
        self.recent = torch.tensor(recent[-HISTORY:])
        classes, counts = recent[:, CLASS].astype(int), self.reference.class_counts.numpy()
        seen = np.zeros_like(counts) if self.stream_classes is None else self.stream_classes.numpy()
        mix = mix_distances(classes, len(values), counts + seen)
        tolls = np.exp(_CLASS_EFFECTS * mix.max(0)[:, None] * self.reference.class_spread.numpy())
        wealth, leads = self.bets.play(values[:, STATISTICS], tolls, positions)
        self.stream_classes = torch.from_numpy(
            seen + np.bincount(classes[-len(values) :], minlength=len(counts))
        )

        log_evidence = wealth + np.log(FALSE_ALARM_CHANCE)
        if self.alarm:
            began = not self.ongoing and leads[-1] > _LEAD_TO_RESUME
            self.ongoing = bool(began or (self.ongoing and leads[-1] > _LEAD_TO_END))
        else:
            self.alarm = self.ongoing = began = bool(log_evidence.max() >= 0)
            self.evidence = 1.0 if began else float(np.exp(log_evidence[-1]))
        if began:
            assert self.bets.leads is not None and self.bets.lead_starts is not None
            self.since = int(self.bets.lead_starts[self.bets.leads.argmax()])
        if self.alarm:
            self.bets.empty_urn()
            self.stream_classes = None
        if began or (self.ongoing and leads[-1] > _LEAD_TO_RESUME):
            drifted_rows = max(16, int((recent[-HISTORY:, -1] >= self.since).sum()))
            self.kind = self._describe(recent[-drifted_rows:, :-1][:, STATISTICS])
        elif not self.alarm:
            self.kind = "class-mix" if self._mix_has_changed(classes) else None

    def _mix_has_changed(self, classes: Array) -> bool:
        counts = self.reference.class_counts.numpy()
        usual = counts / counts.sum()
        distance = mix_distances(classes, 1, counts)[-1, 0]
        return bool(
            distance**2
            > 6 * np.sqrt(usual @ usual) / min(len(classes), HISTORY // 2) + 4 / counts.sum()
        )

    def _describe(self, statistics: Array) -> Kind:
        """Unknowns take some rows far, and leave the rest as they were. A shift moves all."""
        calm = statistics[statistics[:, 0] <= self.reference.median_score, 1:]
        calm_share, high_share = (
            len(calm) / len(statistics),
            np.mean(statistics[:, 0] > self.reference.high_score),
        )
        affected = 1 - 2 * calm_share - len(statistics) ** -0.5
        if not 0.15 < calm_share < 0.6 or high_share - 0.03 < 0.2 * max(0, affected):
            return "shift"
        mean, deviation = self.reference.calm.numpy()[:, 1:]
        chance = 1 / len(calm) + 2 / self.bets.calibration_rows
        moved = float(np.mean(((calm.mean(0) - mean) / deviation) ** 2))
        return "shift" if moved > 0.03 + 1.7 * chance else "unknowns"
