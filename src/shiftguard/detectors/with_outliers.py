"""Any detector, with what the outliers of `fit` taught."""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from shiftguard.core import Ragged, Reference, Signals
from shiftguard.core.signals import ENCODER
from shiftguard.detectors.auto.taught import CAUSE, Taught
from shiftguard.detectors.auto.validation import ValidationSplit
from shiftguard.detectors.base import Detector
from shiftguard.errors import ShiftguardError
from shiftguard.models import Need, TappedModel


class WithOutliers(Detector, tag="detector:with-outliers"):
    """A fitted detector whose score rises for rows like the outliers. Others keep theirs."""

    detector: Detector
    taught: Taught
    median: float  # of normal rows' scores
    unit: float

    def __post_init__(self) -> None:
        vars(self)["name"] = self.detector.name  # on the class, it would enter the registry

    def __str__(self) -> str:
        return str(self.detector)

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        return self.detector.needs(model)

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

    @property
    def explains(self) -> bool:
        return self.detector.explains

    def explain(self, signals: Signals) -> Ragged:
        return self.detector.explain(signals)

    @property
    def has_heatmap(self) -> bool:
        return self.detector.has_heatmap

    def heatmap(self, signals: Signals) -> Tensor:
        return self.detector.heatmap(signals)

    @property
    def extra_passes(self) -> bool:  # type: ignore[override]
        return self.detector.extra_passes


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
