"""The threshold and the drift monitor's reference, from rows that nothing was fitted on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shiftguard.calibration.class_scales import ClassScales, cross_fitted, has_hard_class
from shiftguard.calibration.frequent import FrequentInputs
from shiftguard.calibration.groups import Frequent, Groups, first_occurrences
from shiftguard.calibration.threshold import Promise, Threshold
from shiftguard.core import Reference, Signals
from shiftguard.drift.coverage import Coverage
from shiftguard.drift.reference import DriftReference, rows_for_one
from shiftguard.drift.repeats import RepeatFilter
from shiftguard.errors import require
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.step import observe
from shiftguard.models import TappedModel

_ROUNDING = 1e-6
Measure = Callable[[Signals], Tensor]


@dataclass(frozen=True)
class CalibrationSet:
    data: Reference
    groups: Groups  # of the rows of `data`
    frequent_data: Reference
    frequent: Frequent
    digests: Tensor  # of the rows in the store and, after them, of any that were fitted on earlier
    model: TappedModel

    @property
    def _classifies(self) -> bool:
        return self.model.logit_task == "classification"

    def threshold(self, scores: Tensor, promise: Promise) -> Threshold:
        weights = self.groups.weights
        # A tie with a calibration row must not be broken by another batch's rounding.
        scores = scores + _ROUNDING * (scores.abs() + scores.abs().median().clamp_max(1))
        threshold = Threshold.fit(scores, promise, weights)
        if self._classifies:
            predicted = self.data.map(lambda signals: signals.z.argmax(1)).cpu()
            flagged = threshold(scores)[1].cpu()
            if has_hard_class(flagged, predicted, weights, promise.false_alarms):
                threshold = self._scaled_threshold(scores, predicted, promise) or threshold
        if len(self.frequent_data):
            features = self.frequent_data.map(lambda signals: signals.features)
            threshold.frequent = FrequentInputs.fit(features, self.frequent.input, self.model.dtype)
        return threshold

    def _scaled_threshold(
        self, scores: Tensor, predicted: Tensor, promise: Promise
    ) -> Threshold | None:
        weights = self.groups.weights
        by_class = (scores.cpu(), predicted, weights, self.data.classes)
        if not (scales := ClassScales.fit(*by_class)):
            return None
        scaled = cross_fitted(*by_class, self.groups.group).to(scores.device)
        threshold = Threshold.fit(scaled, promise, weights)
        flagged = threshold(scales(scores.cpu(), predicted).to(scores.device))[1].cpu()
        threshold.scales = scales.to(scores.device)
        # A class with two modes has another scale in each fold, so the threshold suits none.
        share = float(weights[flagged].sum() / weights.sum())
        return threshold if threshold.p_value / 3 <= share <= promise.false_alarms else None

    def calibrated(self, fitted: Fitted, measure: Measure) -> Fitted:
        """With a new threshold and drift reference. `measure` gives each row's score for the
        verdict and, after it, what the monitor sees."""
        measured = self.data.map(measure)
        require(
            not measured.isnan().any(),
            f"{fitted.detector or fitted.watcher} gives NaN for some calibration rows. Mend it, or "
            "choose another detector.",
        )
        scores, drift = measured[:, 0].contiguous(), self._drift_reference(measured[:, 1:], measure)
        threshold = self.threshold(scores, fitted.promise) if fitted.detector else None
        if threshold and self._classifies:
            predicted = self.data.map(lambda signals: signals.z.argmax(1))
            flagged = threshold(threshold.scales(scores, predicted) if threshold.scales else scores)
            drift.coverage = self._coverage(flagged[1], drift, fitted.promise)
        return replace(fitted, threshold=threshold, drift=drift, stream_name=None)

    def _drift_reference(self, observed: Tensor, measure: Measure) -> DriftReference:
        rows = observed.cpu().double().numpy()
        frequent = rows[:0]
        if len(self.frequent_data):
            first = first_occurrences(self.frequent.input)
            ones = self.frequent_data[first].map(measure)[:, 1:].cpu().double()
            frequent = ones[self.frequent.input[first].argsort()].numpy()
        stride = rows_for_one(rows, self.groups.group.numpy())
        single = self.groups.representatives(
            stride, self.digests[self.data.rows], len(frequent) > 0
        ).numpy()
        repeats = RepeatFilter.fit(rows[single], stride, frequent, self.frequent.shares)
        repeats.chance_share = 12 / len(self.digests)
        labels = self.data.labels.numpy()[single]
        reference = DriftReference.fit(rows[single], labels, self.data.classes, repeats)
        reference.seen = self.digests.unique()
        return reference

    def _coverage(self, flagged: Tensor, reference: DriftReference, promise: Promise) -> Coverage:
        """A class is covered if it has rows enough for the promise, and not clearly more flags."""
        weights, labels, classes = self.groups.weights, self.data.labels, self.data.classes
        rows, flags = (labels.bincount(x, classes) for x in (weights, weights * flagged.cpu()))
        allowed = promise.false_alarms * rows
        covered = (rows >= promise.rows_needed) & (flags <= allowed + 1.5 * allowed.sqrt())
        return Coverage.fit(reference.class_counts.numpy(), covered, promise.false_alarms)


def measure(fitted: Fitted, source: Signals, answer: Signals | None = None) -> Tensor:
    """[rows, 1 + columns]: the score of the `answer`, and the observation of the `source`."""
    score = (fitted.detector or fitted.watcher).score(source if answer is None else answer)
    shared = answer is None and not (fitted.detector and fitted.drift_detector)
    observed = observe(fitted, source, None, score if shared else None)
    return torch.cat([score[:, None], observed.to(score)], 1)
