"""The drift monitor: has the stream stopped looking like the calibration data?"""

from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from shiftguard.calibration.betting import Array, Bet, Bets
from shiftguard.calibration.class_mix import HISTORY, mix_distances
from shiftguard.calibration.lookout import CLASS, SKETCH, STATISTICS
from shiftguard.parts import Part, streaming

Kind = Literal["shift", "unknowns", "class-mix"]
FALSE_ALARM_CHANCE = 0.05
_SLICE = 64
_REPEAT_WINDOW = 8
_REPEAT_SHARES = (0.05, 0.3)  # of the usual distance; images have a sketch to confirm a repeat
_CLASS_EFFECTS = 4.0  # how many standard deviations of a bet's class means the class mix explains
_LEAD_TO_RESUME, _LEAD_TO_END = 14.0, 6.0
_WORDS = {
    "shift": "inputs have shifted",
    "unknowns": "unknown inputs have appeared",
    "class-mix": "only the mix of classes has changed, which is no alarm",
}


class DriftMonitor(Part):
    """On a stream that is exchangeable with the calibration rows, the chance that `alarm` is ever
    raised is at most 5%, however long the stream and however often it is looked at."""

    bets: Bets
    class_spread: Tensor  # [bets]: how much a bet's mean payoff differs between classes
    usual_classes: Tensor  # [classes]: counts of the predictions
    calm: Tensor  # [2, statistics]: mean and deviation over rows with a score below the median
    median_score: float
    high_score: float  # 3% of normal rows score higher
    repeat_distances: list[float]  # squared, along the axes; without and with a sketch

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
    def fit(cls, observed: Tensor, labels: Tensor, classes: int) -> Self:
        rows = observed.cpu().double().numpy()
        statistics = rows[:, STATISTICS]
        bets = Bets.on(statistics, _bets(statistics.shape[1]))
        _, label, sizes = np.unique(labels.cpu().numpy(), return_inverse=True, return_counts=True)
        means = np.zeros((len(sizes), len(bets.signs)))
        np.add.at(means, label, bets.paid(statistics) / sizes[label, None])
        median = float(np.median(statistics[:, 0]))
        calm = statistics[statistics[:, 0] <= median]
        axes = torch.from_numpy(statistics[:1000, 2:])
        distances = (
            torch.pdist(axes).square().numpy() if axes.numel() and len(axes) > 1 else np.zeros(1)
        )
        typical = np.median(distances)
        repeats = (min(x * typical, np.quantile(distances, x / 25)) for x in _REPEAT_SHARES)
        return cls(
            bets,
            torch.from_numpy(means.std(0)),
            torch.from_numpy(np.bincount(rows[:, CLASS].astype(int), minlength=classes)),
            torch.from_numpy(np.stack([calm.mean(0), calm.std(0) + 1e-12])),
            median,
            float(np.quantile(statistics[:, 0], 0.97)),
            list(map(float, repeats)),
        )

    def update(self, observed: Tensor, rows: int | None = None) -> Tensor:
        """Takes the observations of the next `rows` rows, or of an even sample of them.

        Returns, for each observation, whether it was made under drift.
        """
        rows, values = len(observed) if rows is None else rows, observed.cpu().double().numpy()
        positions = self.rows + np.arange(len(values)) * rows // max(1, len(values))
        drifted = np.zeros(len(values), dtype=bool)
        for start in range(0, len(values), _SLICE):
            some, was_ongoing = slice(start, start + _SLICE), self.ongoing
            counted = self._are_new(values[some])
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self  # it works in NumPy

    def _are_new(self, values: Array) -> Array:
        """A near-copy of one of the last few rows, as in video, is no fresh evidence."""
        blank = np.full((_REPEAT_WINDOW, values.shape[1]), np.nan)
        seen = np.vstack([blank if self.last_seen is None else self.last_seen.numpy(), values])
        self.last_seen = torch.tensor(seen[-_REPEAT_WINDOW:])
        before = sliding_window_view(seen[:-1], _REPEAT_WINDOW, 0)  # [rows, columns, window]
        apart = (before - values[:, :, None]) ** 2
        limit = self.repeat_distances[bool(values[:, SKETCH].any())]
        near = apart[:, STATISTICS][:, 2:].sum(1) < limit
        # Heavy corruption makes the features of different images alike, but not their layout.
        new: Array = ~(near & (apart[:, SKETCH].sum(1) < 0.5)).any(1)
        return new

    def _test(self, values: Array, positions: Array) -> None:
        recent = np.column_stack([values, positions])
        recent = recent if self.recent is None else np.vstack([self.recent.numpy(), recent])
        self.recent = torch.tensor(recent[-HISTORY:])
        classes, counts = recent[:, CLASS].astype(int), self.usual_classes.numpy()
        seen = np.zeros_like(counts) if self.stream_classes is None else self.stream_classes.numpy()
        mix = mix_distances(classes, len(values), counts + seen)
        tolls = np.exp(_CLASS_EFFECTS * mix.max(0)[:, None] * self.class_spread.numpy())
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
        counts = self.usual_classes.numpy()
        usual = counts / counts.sum()
        distance = mix_distances(classes, 1, counts)[-1, 0]
        return bool(
            distance**2
            > 6 * np.sqrt(usual @ usual) / min(len(classes), HISTORY // 2) + 4 / counts.sum()
        )

    def _describe(self, statistics: Array) -> Kind:
        """Unknowns take some rows far, and leave the rest as they were. A shift moves all."""
        calm = statistics[statistics[:, 0] <= self.median_score, 1:]
        calm_share, high_share = (
            len(calm) / len(statistics),
            np.mean(statistics[:, 0] > self.high_score),
        )
        affected = 1 - 2 * calm_share - len(statistics) ** -0.5
        if not 0.15 < calm_share < 0.6 or high_share - 0.03 < 0.2 * max(0, affected):
            return "shift"
        mean, deviation = self.calm.numpy()[:, 1:]
        chance = 1 / len(calm) + 2 / self.bets.calibration_rows
        moved = float(np.mean(((calm.mean(0) - mean) / deviation) ** 2))
        return "shift" if moved > 0.03 + 1.7 * chance else "unknowns"


def _bets(statistics: int) -> list[Bet]:
    """Half of the wealth is on higher scores, and half on a move of any statistic."""

    def all_move(by: float) -> Callable[[Array], Array]:
        return lambda z: np.exp(by * z - by**2 / 2)

    def some_move(share: float, by: float) -> Callable[[Array], Array]:
        return lambda z: 1 - share + share * all_move(by)(z)

    on_score = (some_move(0.1, 1.8), some_move(0.1, 1.8), some_move(0.3, 2), all_move(0.4))
    return [Bet(0, 1.0, payoff, 1 / len(on_score)) for payoff in on_score] + [
        Bet(statistic, sign, all_move(by), 1 / (4 * statistics))
        for statistic in range(statistics)
        for sign in (1.0, -1.0)
        for by in (0.5, 1.0)
    ]
