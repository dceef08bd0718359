"""The threshold and the drift monitor's reference, from rows that nothing was fitted on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shiftguard.calibration.frequent import FrequentInputs
from shiftguard.calibration.groups import Frequent, Groups, first_occurrences
from shiftguard.calibration.lengths import LengthRange
from shiftguard.calibration.scored import ScoredRows
from shiftguard.calibration.threshold import Promise, Threshold
from shiftguard.core import Reference, Signals
from shiftguard.core.signals import HEATMAP
from shiftguard.drift.coverage import Coverage
from shiftguard.drift.reference import DriftReference, rows_for_one
from shiftguard.drift.repeats import RepeatFilter
from shiftguard.errors import require
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.retaining import Read, with_accuracy
from shiftguard.guard.step import observe
from shiftguard.models import TappedModel
from shiftguard.models.by_sentence import SENTENCE_FACTS, text_sizes

_BLOCK = 1024
Measure = Callable[[Signals], Tensor]


@dataclass(frozen=True)
class CalibrationSet:
    data: Reference
    groups: Groups  # of the rows of `data`
    frequent_data: Reference
    frequent: Frequent
    digests: Tensor  # of the rows in the store and, after them, of any that were fitted on earlier
    model: TappedModel
    read: Read

    @property
    def _classifies(self) -> bool:
        return self.model.logit_task == "classification"

    def scored(self, scores: Tensor) -> ScoredRows:
        predicted = self.data.map(lambda x: x.z.argmax(1)).cpu() if self._classifies else None
        classes = self.data.classes if self._classifies else 0
        return ScoredRows(scores, self.groups.weights, self.groups.group, predicted, classes)

    def threshold(self, scores: Tensor, promise: Promise) -> Threshold:
        return self._with_frequent(self.scored(scores).threshold(promise))

    def _with_frequent(self, threshold: Threshold) -> Threshold:
        if len(self.frequent_data):
            features = self.frequent_data.map(lambda signals: signals.features)
            threshold.frequent = FrequentInputs.fit(
                features,
                self.frequent.input,
                torch.bfloat16 if self.model.int8 else self.model.dtype,
            )
        return threshold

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
        fitted, threshold = self._retained(fitted, scores), None
        rows = scored_rows(self.model, fitted) if fitted.lessons else self.scored(scores)
        if fitted.detector:
            threshold = self._with_frequent(rows.threshold(fitted.promise))
            if threshold.frequent and fitted.detector.has_heatmap:
                heatmaps = self.frequent_data.map(lambda x: fitted.with_heatmap(x).dense(HEATMAP))
                threshold.frequent = threshold.frequent.with_heat(heatmaps, self.frequent.input)
        if threshold and self._classifies:
            covered = rows.covered(threshold, self.data.labels, fitted.promise)
            counts = drift.class_counts.numpy()
            drift.coverage = Coverage.fit(counts, covered, fitted.promise.false_alarms)
        if fitted.retained and self._classifies:
            fitted = with_accuracy(
                fitted, self.data, self.read, rows.flagged(threshold) if threshold else None
            )
        of_texts = SENTENCE_FACTS in self.data.first.extras
        lengths = LengthRange.of(self.data.map(text_sizes)) if of_texts else None
        return replace(fitted, threshold=threshold, drift=drift, lengths=lengths, stream_name=None)

    def _retained(self, fitted: Fitted, scores: Tensor) -> Fitted:
        if fitted.retained is None or fitted.space is None:
            return fitted
        retained = replace(
            fitted.retained,
            calibration=self.read.kept(self.model, fitted.space, self.data, scores),
            calibration_references=self.read.references(self.data),
            weights=self.groups.weights,
            groups=self.groups.group,
            settled=~torch.isin(fitted.retained.normal.digests, self.digests),
        )
        return replace(fitted, retained=retained)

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


def scored_rows(model: TappedModel, fitted: Fitted) -> ScoredRows:
    """The retained calibration rows, with what `update` has taught.

    A row that was reviewed as normal since they were drawn lowers none of their scores. So it can
    only take flags away, even if it is one of them, or of their groups.
    """
    retained, classifies = fitted.retained, model.logit_task == "classification"
    assert retained and retained.calibration and retained.weights is not None
    assert retained.groups is not None
    rows, scores = retained.calibration, retained.calibration.scores.to(model.device)
    if fitted.lessons:
        lessons = fitted.lessons.with_normal(retained.settled.to(model.device))
        columns = scores, rows.points(), *[rows.spots] * bool(fitted.space and fitted.space.spots)
        blocks = zip(*(x.to(model.device).split(_BLOCK) for x in columns), strict=True)
        scores = torch.cat([lessons(*block) for block in blocks])
    predicted = rows.predicted if classifies else None
    return ScoredRows(scores, retained.weights, retained.groups, predicted, model.logit_count)


def measure(fitted: Fitted, source: Signals, answer: Signals | None = None) -> Tensor:
    """[rows, 1 + columns]: the score of the `answer`, and the observation of the `source`."""
    score = (fitted.detector or fitted.watcher).score(source if answer is None else answer)
    shared = answer is None and not (fitted.detector and fitted.drift_detector)
    observed = observe(fitted, source, None, score if shared else None)
    return torch.cat([score[:, None], observed.to(score)], 1)
