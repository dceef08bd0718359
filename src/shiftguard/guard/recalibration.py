"""A new threshold and drift reference for a fitted guard, from new in-distribution data."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from shiftguard.adapters import Adapter, Feed
from shiftguard.calibration.threshold import Promise, Threshold
from shiftguard.core import Reference, Signals
from shiftguard.core.signals import HEATMAP
from shiftguard.data import open_data
from shiftguard.data.labels import UNLABELLED
from shiftguard.data.prepared import Prepared
from shiftguard.data.reviews.records import verdict_records
from shiftguard.drift.coverage import Coverage
from shiftguard.drift.monitor import DriftMonitor
from shiftguard.errors import require
from shiftguard.feedback.space import UNADAPTED
from shiftguard.guard.calibration import CalibrationSet, measure, scored_rows
from shiftguard.guard.extraction import Extracted, Extraction, prepared_batches
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.labelling import completed
from shiftguard.guard.retaining import Read
from shiftguard.guard.splitting import grouped, too_few_groups
from shiftguard.guard.stream import Stream
from shiftguard.models import TappedModel
from shiftguard.models.by_sentence import SENTENCE_FACTS

_TRIED_ROWS = 256  # on which an adapter finds out what suits the data
_NEAR_CHANCE = 0.2  # of the way from chance to 100%
_NO_SAMPLE = (
    "A threshold from reviewed rows would let almost every unknown pass. Give them to update, and "
    "calibrate on a random sample of normal data."
)


@dataclass(frozen=True)
class ThresholdMove:
    """What `Guard.calibrate` changed.

    Attributes:
        before: The old threshold, as a score.
        after: The new one.
        spreads: The move, in interquartile ranges of the old calibration scores.
        flagged_before: The share of the calibration rows that the old threshold flags.
        accuracy: On the new rows that have a label, if any has.
    """

    before: float
    after: float
    spreads: float
    flagged_before: float
    accuracy: float | None

    def __str__(self) -> str:
        accuracy = "" if self.accuracy is None else f" The model gets {self.accuracy:.1%} right."
        return (
            f"The threshold moved from {self.before:.4g} to {self.after:.4g}, by "
            f"{self.spreads:+.2f} interquartile ranges of the old scores. The old one flagged "
            f"{self.flagged_before:.1%} of the calibration rows.{accuracy}"
        )


def calibrate(
    model: TappedModel,
    fitted: Fitted,
    stream: Stream,
    data: Any,
    false_alarms: float | None,
    certainty: float | None,
) -> tuple[Fitted, ThresholdMove]:
    require(fitted.detector, "A guard without a detector has no threshold to calibrate.")
    given = {"false_alarms": false_alarms, "certainty": certainty}
    changes = {name: value for name, value in given.items() if value is not None}
    require(changes or data is not None, "Pass new normal data, false_alarms or certainty.")
    promise = replace(fitted.promise, **changes)
    if data is not None:
        return _recalibrated(model, replace(fitted, promise=promise), stream, data)
    fitted, move = _with_promise(model, fitted, promise)
    follow_promise(stream, fitted)
    return fitted, move


def _recalibrated(
    model: TappedModel, fitted: Fitted, stream: Stream, data: Any
) -> tuple[Fitted, ThresholdMove]:
    """The stream goes on with a new monitor. If this fails, it stays as it was."""
    require(verdict_records(data) is None, f"This is a table of verdicts. {_NO_SAMPLE}")
    source = open_data(data, model.modality, model.classes)
    assert fitted.threshold is not None
    _require_enough(source.size, fitted.promise)

    def feed_of(prepared: Prepared) -> Feed | None:
        if prepared.inputs is None:
            return None
        stream.bind(model, prepared.inputs)
        return Feed(model, prepared.inputs, fitted.needs(model))

    def extract(prepared: Prepared, feed: Feed | None) -> Extracted:
        if feed is None:
            return Extracted.of(prepared, None)
        answer = stream.adapted(feed) if stream.adapter else None
        source = feed.source if answer else fitted.with_heatmap(feed.source)
        answer = answer and fitted.with_heatmap(answer)
        extras = {x: source.extras[x] for x in (fitted.space.extras if fitted.space else ())}
        extras |= {k: x for k, x in (answer or source).extras.items() if k == HEATMAP}
        extras |= {x: y for x, y in source.extras.items() if x == SENTENCE_FACTS}
        extras |= {"measured": measure(fitted, source, answer)}
        extras |= {UNADAPTED: feed.source.features} if answer else {}
        return Extracted.of(prepared, replace(answer or feed.source, extras=extras))

    batches = ((x, feed_of(x)) for x in prepared_batches(model, source, fitted.batch_size))
    first = list(islice(batches, math.ceil(_TRIED_ROWS / fitted.batch_size)))
    tried = [feed for _, feed in first if feed]
    with (stream.adapter or Adapter()).calibrating(tried, fitted.watcher):
        labelled = "label" in model.answers
        read = Extraction.of((extract(*batch) for batch in chain(first, batches)), labelled)
        labels = _labels(model, read)
        accuracy = _accuracy(model, labels, read.predictions)
        rows = _calibration_set(model, fitted, Read(read, labels, [source], read.rows[:0]))
        old = fitted.threshold
        before = rows.data.map(partial(_judged_before, fitted)).cpu()
        _require_no_selection(before, old)
        new = rows.calibrated(fitted, _measured)
        revision = stream.revision
    assert new.threshold is not None and new.drift is not None
    stream.monitor, stream.calibrated_revision = DriftMonitor.on(new.drift), revision

    moved, share = _spreads(old, new.threshold), float(before[:, 1].mean())
    return new, ThresholdMove(old.score, new.threshold.score, moved, share, accuracy)


def _measured(signals: Signals) -> Tensor:
    return signals.dense("measured")


def _judged_before(fitted: Fitted, signals: Signals) -> Tensor:
    """[rows, 2]: the score on the old threshold's scale, and 1 where it flags the row."""
    assert fitted.threshold is not None
    score, scales = fitted.taught(_measured(signals)[:, 0], signals), fitted.threshold.scales
    flagged = fitted.threshold(score, signals)[1]
    return torch.stack([scales(score, signals.z.argmax(1)) if scales else score, flagged], 1)


def _require_no_selection(before: Tensor, old: Threshold) -> None:
    """Shifted rows may all be flagged too, but they do not pile up right at the threshold."""
    low, high = before[:, 0].quantile(before.new_tensor([0.25, 0.75])).tolist()
    require(
        before[:, 1].mean() < 0.99 or low - old.score > 0.5 * (high - low),
        f"These look like the rows that the guard has flagged. {_NO_SAMPLE}",
    )


def _with_promise(
    model: TappedModel, fitted: Fitted, promise: Promise
) -> tuple[Fitted, ThresholdMove]:
    """Another rank among the same calibration scores."""
    old, drift = fitted.threshold, fitted.drift
    assert old is not None
    rows = int(old.rows + 1e-3)
    _require_enough(rows, promise, " in the guard's calibration sample")
    new = replace(old, rank=promise.rank(rows))
    accuracy = fitted.accuracy and replace(fitted.accuracy, unflagged=None)
    if drift and drift.coverage and fitted.retained and fitted.retained.calibration:
        covered = scored_rows(model, fitted).covered(
            new, fitted.retained.calibration.labels, promise
        )
        covered = covered[: len(drift.class_counts)]
        drift = replace(
            drift, coverage=Coverage.fit(drift.class_counts.numpy(), covered, promise.false_alarms)
        )
    move = ThresholdMove(old.score, new.score, _spreads(old, new), (old.rank - 1) / rows, None)
    return replace(fitted, promise=promise, threshold=new, drift=drift, accuracy=accuracy), move


def follow_promise(stream: Stream, fitted: Fitted) -> None:
    """A stream that began under another rate goes on, and counts its flags against this one."""
    monitor, coverage = stream.monitor, fitted.drift and fitted.drift.coverage
    if not (monitor and monitor.coverage and fitted.drift and coverage):
        return
    if monitor.coverage.false_alarms != coverage.false_alarms:
        monitor.reference, monitor.coverage = fitted.drift, coverage.restarted()


def _spreads(old: Threshold, new: Threshold) -> float:
    low, high = old.scores[len(old.scores) // 4], old.scores[3 * len(old.scores) // 4]
    return (new.score - old.score) / (float(high - low) or 1.0)


def _labels(model: TappedModel, read: Extraction) -> Tensor:
    if not (model.classes and read.labels.present()):
        return torch.full_like(read.predictions, UNLABELLED if "label" in model.answers else 0)
    indices = read.labels.own_indices if model.has_learnt_classes else read.labels.indices
    return indices(model.classes)


def _accuracy(model: TappedModel, labels: Tensor, predictions: Tensor) -> float | None:
    """A threshold that accepts inputs on which the model guesses would hide its failure."""
    labelled = labels != UNLABELLED
    if "label" not in model.answers or not labelled.any():
        return None
    right, chance = (labels == predictions)[labelled], 1 / len(model.classes or ())
    accuracy = float(right.float().mean())
    require(
        accuracy > chance + min(2 * chance, _NEAR_CHANCE * (1 - chance)),
        f"The model gets {accuracy:.1%} of these {len(right):,} labelled rows right, and chance is "
        f"{chance:.1%}. Calibrating would declare inputs normal on which it only guesses. Adapt or "
        "retrain it first. If the labels are not its classes, pass sg.Data(..., labels=False).",
    )
    return accuracy


def _calibration_set(model: TappedModel, fitted: Fitted, every: Read) -> CalibrationSet:
    """Of the groups that have no row that was fitted on."""
    assert fitted.rows is not None
    read, labels = every.extraction, every.labels
    promise, earlier = fitted.promise, fitted.rows.fitted_digests.cpu()
    if fitted.retained:
        earlier = torch.cat([earlier, fitted.retained.outliers.digests])
    unseen = read.digests[~torch.isin(read.digests, earlier)].unique()
    _require_enough(len(unseen), promise, " besides duplicates, bad rows and those fitted on")
    groups, frequent = grouped(model, read, read.rows, promise)
    seen = torch.isin(read.digests[groups.rows], earlier)
    groups = groups[~torch.isin(groups.group, groups.group[seen])]
    require(groups.worth >= promise.rows_needed, too_few_groups("the data", read, groups, promise))

    def view(rows: Tensor) -> Reference:
        return completed(read.view(model, rows, labels))

    digests = torch.cat([read.digests, earlier])
    return CalibrationSet(
        view(groups.rows), groups, view(frequent.rows), frequent, digests, model, every
    )


def _require_enough(rows: int | None, promise: Promise, detail: str = "") -> None:
    require(
        rows is None or rows >= promise.rows_needed,
        f"There are {rows} rows{detail}, and promising {promise} needs {promise.rows_needed}. "
        "Add data, raise false_alarms or lower certainty.",
    )
