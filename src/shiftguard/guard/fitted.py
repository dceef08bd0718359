"""What `fit` makes. No row of a stream changes any of it."""

from collections.abc import Collection
from dataclasses import replace

from torch import Tensor

from shiftguard.calibration.lengths import LengthRange
from shiftguard.calibration.threshold import Promise, Threshold
from shiftguard.core import Signals
from shiftguard.core.signals import HEATMAP
from shiftguard.core.threads import all_threads
from shiftguard.detectors import Detector
from shiftguard.drift.projection import DriftProjection
from shiftguard.drift.reference import DriftReference
from shiftguard.feedback.accuracy import Accuracy
from shiftguard.feedback.classes import OnFirstProbe
from shiftguard.feedback.estimate import AccuracyEstimator
from shiftguard.feedback.lessons import Lessons
from shiftguard.feedback.retained import Retained
from shiftguard.feedback.space import Space, UnadaptedFeatures
from shiftguard.models import Need, TappedModel
from shiftguard.parts import Part


class RowCounts(Part, tag="row-counts"):
    """What became of the rows given to `fit`."""

    fitting: int
    calibration: int
    outliers: int
    duplicates: int
    skipped: int
    fitted_digests: Tensor  # so that no threshold or metric is later taken from these rows
    groups: int | None = None  # among the calibration rows
    frequent: int = 0


class Fitted(Part, tag="fitted"):
    promise: Promise
    batch_size: int
    detector: Detector | None
    rows: RowCounts | None = None  # None before `fit`
    threshold: Threshold | None = None
    projection: DriftProjection | None = None
    drift: DriftReference | None = None
    drift_detector: Detector | None = None  # where an adapter needs other scores than `detector`'s
    stream_name: str | None = None  # of a server's folder for this guard; fixed when it is saved
    accuracy: Accuracy | None = None  # on the calibration rows, if they have labels
    estimator: AccuracyEstimator | None = None
    space: Space | None = None
    retained: Retained | None = None
    lessons: Lessons | None = None  # of `update`
    lengths: LengthRange | None = None  # of the calibration texts, if their sentences are read
    more_columns: tuple[str, ...] = ()  # that a review wants of each row: "top" and "point"

    def needs(self, model: TappedModel) -> Collection[Need]:
        own = self.detector.needs(model) if self.detector else ()
        unadapted = UnadaptedFeatures(tuple(need for need in own if need.gives_features()))
        return (*own, *model.encoder_needs, *([unadapted] if self.lessons else []))

    def taught(self, score: Tensor, signals: Signals) -> Tensor:
        """The verdict's score, from the detector's own."""
        if self.lessons is None or self.space is None:
            return score
        spots = self.space.spots_of(self.with_heatmap(signals))
        taught: Tensor = self.lessons(score, self.space(signals), spots)
        return taught

    def with_heatmap(self, signals: Signals) -> Signals:
        """If the detector gives one. Its score then reads that, and saves the work."""
        if not (self.detector and self.detector.has_heatmap) or HEATMAP in signals.extras:
            return signals
        all_threads()
        return replace(signals, extras={**signals.extras, HEATMAP: self.detector.heatmap(signals)})

    def as_fitted(self, signals: Signals) -> Signals:
        """With the logits of the probe that the drift monitor knows."""
        watcher = self.watcher
        return watcher.as_fitted(signals) if isinstance(watcher, OnFirstProbe) else signals

    @property
    def watcher(self) -> Detector:
        """The detector whose scores the drift monitor sees."""
        detector = self.drift_detector or self.detector
        assert detector is not None
        return detector

    def column_names(self, model: TappedModel) -> list[str]:
        judgement = ["score", "p_value", "unknown", "calibrated"] if self.detector else []
        heatmap = [HEATMAP] if self.detector and self.detector.has_heatmap else []
        return model.answers + judgement + heatmap
