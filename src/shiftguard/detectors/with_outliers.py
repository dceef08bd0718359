"""Any detector, with what the outliers of `fit` taught."""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from shiftguard.core import Reference, Signals
from shiftguard.core.signals import ENCODER
from shiftguard.detectors._shared.wrapper import Wrapper
from shiftguard.detectors.auto.taught import CAUSE, Taught
from shiftguard.detectors.auto.validation import ValidationSplit
from shiftguard.detectors.base import Detector
from shiftguard.errors import ShiftguardError


class WithOutliers(Wrapper, tag="detector:with-outliers"):
    """A fitted detector whose score rises for rows like the outliers. Others keep theirs."""

    taught: Taught
    median: float  # of normal rows' scores
    unit: float

    def forward(self, signals: Signals) -> Tensor:
        own = self.detector.score(signals)
        if not self.taught.can_read(signals):
            return own
        return lifted(own, self.taught(signals), self.median, self.unit)

    def contributions(self, signals: Signals) -> dict[str, Tensor]:
        own = self.detector.score(signals)
        found = self.detector.contributions(signals)
        found = found or {f"a high score from {self}": own - self.median}
        return found | {CAUSE: self.score(signals) - own}


def with_outliers(detector: Detector, data: Reference) -> Detector:
    """Of a detector that was fitted on `data`: itself if that left no outliers unused."""
    if not data.outliers or detector.reads_outliers(data):
        return detector
    # Inner layers are left out: a guard gathers them only for `auto`.
    taught = Taught.from_outliers(data, (ENCODER,) * (ENCODER in data.first.extras))
    return WithOutliers(detector, taught, *median_and_unit(_normal_scores(detector, data)))


def median_and_unit(scores: Tensor) -> tuple[float, float]:
    """The unit is the scores' interquartile range, as their upper half shows it."""
    median, high = scores.quantile(scores.new_tensor([0.5, 0.95])).tolist()
    return median, 0.82 * (high - median) or 0.01 * abs(median) or 1.0


def lifted(own: Tensor, lift: Tensor, median: float, unit: float) -> Tensor:
    """A row that the detector is sure of must first come up to the usual ones."""
    return own + unit * lift + (median - own).relu() * (lift / 2).clamp_max(1)


def _normal_scores(detector: Detector, data: Reference) -> Tensor:
    """Of rows that it has not seen, unless it cannot be fitted on any fewer."""
    split = ValidationSplit.of(replace(data, outliers=None))
    if len(split.fitting) > 1:
        with suppress(ShiftguardError):
            return split.scores([detector])[0][:, 0]
    return split.known.map(detector.score)
