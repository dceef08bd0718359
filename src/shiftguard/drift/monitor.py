"""The drift monitor: has the stream stopped looking like the calibration data?"""

from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from shiftguard.drift.betting import Array, Bets
from shiftguard.drift.by_class import ClassTests, Result
from shiftguard.drift.class_mix import HISTORY, WINDOWS, mix_distances
from shiftguard.drift.coverage import Coverage
from shiftguard.drift.projection import CLASS, STATISTICS
from shiftguard.drift.reference import DriftReference
from shiftguard.drift.repeats import RepeatFilter
from shiftguard.parts import HostPart, streaming

Kind = Literal["shift", "unknowns", "frozen", "class-mix"]
FALSE_ALARM_CHANCE = 0.05
_CLASS_TESTS_SHARE = 0.1  # of that chance
_SLICE = 64
SAMPLE_EVERY = 8  # rows, where it needs an unadapted pass of its own
_CLASS_EFFECTS = 4.0  # how many standard deviations of a bet's class means the class mix explains
_LEAD_TO_RESUME, _LEAD_TO_END = 14.0, 6.0
_MOST_LEAK = 0.06  # which takes the largest lead to the end of a drift in 200 rows
_THAW_ROWS = 32
_WORDS = {
    "shift": "inputs have shifted",
    "unknowns": "unknown inputs have appeared",
    "frozen": "one input keeps coming, as from a frozen or blank source",
    "class-mix": "the mix of classes has changed, which is no alarm",
}


class DriftMonitor(HostPart, tag="drift-monitor"):
    """Tests whether a stream is still exchangeable with the calibration data.

    If it is, the chance that `alarm` is ever raised is at most 5%, however long the stream and
    however often it is looked at.

    Attributes:
        alarm: Drift was found. It stays true until `Guard.reset` or `Guard.calibrate`.
        ongoing: The latest rows are still drifted.
        kind: "shift" (all rows have moved), "unknowns" (some have), "frozen" (one input keeps
            coming), or "class-mix" (only the classes' shares have changed, which is no alarm).
        since: The row at which the drift began, from 0.
        rows: How many rows it has seen.
        evidence: The alarm is raised when this reaches 1.
    """

    reference: DriftReference
    bets: Bets
    repeats: RepeatFilter
    class_tests: ClassTests | None = None
    coverage: Coverage | None = None

    alarm: bool = streaming(False)
    ongoing: bool = streaming(False)
    kind: Kind | None = streaming()
    since: int | None = streaming()
    rows: int = streaming(0)
    evidence: float = streaming(0.0)
    recent: Tensor | None = streaming()  # the latest observations that counted, with their rows
    stream_classes: Tensor | None = streaming()
    leak: float = streaming(0.0)  # what the leads lose with each row, while a drift goes on
    frozen_until: int = streaming(0)

    @classmethod
    def on(cls, reference: DriftReference) -> Self:
        """A monitor that has seen no row."""
        parts = (reference.bets, reference.repeats, reference.class_tests, reference.coverage)
        copies: list[Any] = [part and part.restarted() for part in parts]
        return cls(reference, *copies)

    def update(
        self,
        observed: Tensor,
        rows: int,
        digests: Tensor,
        flagged: Tensor | None = None,
        patient: bool = False,
    ) -> Tensor:
        """Takes the observations of the next `rows` rows, or of an even sample of them.

        Returns, for each observation, whether it lies outside the promise. A `patient` monitor
        counts no skipped row towards a drift's end, and so calls it late rather than falsely.
        """
        values = observed.cpu().double().numpy()
        flags = np.zeros(len(values)) if flagged is None else flagged.cpu().numpy()
        positions = self.rows + np.arange(len(values)) * rows // max(1, len(values))
        unseen, void = ~self.reference.has_seen(digests.numpy()), np.zeros(len(values), dtype=bool)
        finite = np.flatnonzero(np.isfinite(values).all(1))
        step = min(rows / max(1, len(values)), SAMPLE_EVERY)
        for start in range(0, len(finite), _SLICE):
            some, was_void = finite[start : start + _SLICE], self.void_since is not None
            fresh, frozen_since = self.repeats.update(
                values[some], positions[some], digests.numpy()[some], step
            )
            if len(counted := some[fresh & unseen[some]]):
                self._test(values[counted], positions[counted], flags[counted], patient)
            if frozen_since is not None:
                self._freeze(frozen_since, int(positions[some[-1]]))
            void[some] = was_void
            if (since := self.void_since) is not None and not was_void:
                void[: some[-1] + 1] |= positions[: some[-1] + 1] >= since
        self.rows += rows
        return torch.from_numpy(void)

    @property
    def void_since(self) -> int | None:
        """If the latest rows lie outside the promise, the first of them."""
        if self.ongoing:
            return self.since or 0
        return self.coverage.since if self.coverage and self.coverage.void else None

    def reset(self) -> None:
        """Forgets the stream."""
        super().reset()
        for part in filter(None, (self.bets, self.repeats, self.class_tests, self.coverage)):
            part.reset()

    def status(self) -> dict[str, Any]:
        """The attributes above, as JSON values."""
        names = ("alarm", "ongoing", "kind", "since", "rows", "evidence")
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        if not self.alarm:
            if self.void_since is not None:
                return "the mix of classes has changed, to some that the promise does not cover"
            return _WORDS[self.kind] if self.kind else f"none in {self.rows:,} rows"
        ended = "" if self.ongoing else "; it has ended"
        return f"alarm: {_WORDS[self.kind or 'shift']}, from about row {self.since:,}{ended}"

    __repr__ = __str__

    def _freeze(self, since: int, position: int) -> None:
        self.since = self.since if self.ongoing else since
        self.alarm, self.ongoing, self.kind, self.evidence = True, True, "frozen", 1.0
        self.frozen_until, self.leak = position + _THAW_ROWS, _MOST_LEAK

    def _test(self, values: Array, positions: Array, flagged: Array, patient: bool) -> None:
        recent = np.column_stack([values, positions])
        recent = recent if self.recent is None else np.vstack([self.recent.numpy(), recent])
        self.recent, new = torch.tensor(recent[-HISTORY:]), len(values)
        classes, counts = recent[:, CLASS].astype(int), self.reference.class_counts.numpy()
        seen = np.zeros_like(counts) if self.stream_classes is None else self.stream_classes.numpy()
        self.stream_classes = torch.from_numpy(
            seen + np.bincount(classes[-new:], None, len(counts))
        )
        if self.coverage:
            self.coverage.update(classes, flagged, positions)

        mix = mix_distances(classes, new, counts + seen).max(0)
        tolls = _CLASS_EFFECTS * mix[:, None] * self.reference.class_spread.numpy()
        if self.ongoing:
            gaps = np.diff(recent[:, -1], prepend=recent[0, -1] - 1)[-new:]
            tolls += self.leak * gaps.clip(max=1 if patient else SAMPLE_EVERY)[:, None]
        wealth, leads = self.bets.play(values[:, STATISTICS], np.exp(tolls), positions)
        in_class = Result()
        if self.class_tests:
            in_class = self.class_tests.play(recent[:, :-1], positions)
            wealth += np.log(1 - _CLASS_TESTS_SHARE)
        best = max(wealth.max(), in_class.log_wealth + np.log(_CLASS_TESTS_SHARE))

        lead, by_class = max(leads[-1], in_class.lead), in_class.lead > leads[-1]
        frozen = positions[0] < self.frozen_until
        if self.alarm:
            began = not self.ongoing and lead > _LEAD_TO_RESUME
            self.ongoing = bool(began or frozen or (self.ongoing and lead > _LEAD_TO_END))
        else:
            self.alarm = self.ongoing = began = bool(best + np.log(FALSE_ALARM_CHANCE) >= 0)
            self.evidence = 1.0 if began else float(np.exp(wealth[-1]) * FALSE_ALARM_CHANCE)
        if began:
            self.since = in_class.since if by_class else self.bets.leader_start
            # A drift that showed quickly would keep showing, so its end may be called quickly too.
            rate = lead / max(1, positions[leads.argmax()] - self.since + 1)
            self.leak = float(np.clip(rate / 4 - 0.02, 0, _MOST_LEAK))
        if self.alarm:
            self.bets.empty_urn()
            self.stream_classes = None
            if self.class_tests:
                self.class_tests.empty_urns()
        if began or (self.ongoing and lead > _LEAD_TO_RESUME and not frozen):
            drifted = recent[-max(16, int((recent[-HISTORY:, -1] >= self.since).sum())) :, :-1]
            alone = by_class and leads[-1] < _LEAD_TO_RESUME
            self.kind = "unknowns" if alone else self._describe(drifted[:, STATISTICS])
        elif not self.alarm:
            skewed = self.coverage and self.coverage.skewed
            self.kind = "class-mix" if skewed or self._mix_has_changed(classes) else None

    def _mix_has_changed(self, classes: Array) -> bool:
        counts = self.reference.class_counts.numpy()
        usual = counts / counts.sum()
        distance = mix_distances(classes, 1, counts, WINDOWS[-1:])[0, 0]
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
