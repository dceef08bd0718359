"""A new threshold and drift reference for a fitted guard, from new in-distribution data."""

import math
from dataclasses import dataclass, replace
from itertools import chain, islice

import torch
from torch import Tensor

from shiftguard.adapters import Adapter, Feed
from shiftguard.calibration.threshold import Promise
from shiftguard.core import Reference, Signals
from shiftguard.data import Source
from shiftguard.data.labels import UNLABELLED
from shiftguard.data.prepared import Prepared
from shiftguard.drift.monitor import DriftMonitor
from shiftguard.errors import require
from shiftguard.guard.calibration import CalibrationSet, measure
from shiftguard.guard.extraction import Extracted, Extraction, prepared_batches
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.labelling import completed
from shiftguard.guard.splitting import grouped, too_few_groups
from shiftguard.guard.stream import Stream
from shiftguard.models import TappedModel
from shiftguard.models.probe import NamedProbe

_TRIED_ROWS = 256  # on which an adapter finds out what suits the data
_NEAR_CHANCE = 0.2  # of the way from chance to 100%


@dataclass(frozen=True)
class ThresholdMove:
    """What `Guard.calibrate` changed.

    Attributes:
        before: The old threshold, as a score.
        after: The new one.
        spreads: The move, in interquartile ranges of the old calibration scores.
        flagged_before: The share of the new rows that the old threshold flags.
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
            f"{self.flagged_before:.1%} of these rows.{accuracy}"
        )


def recalibrate(
    model: TappedModel, fitted: Fitted, stream: Stream, source: Source
) -> tuple[Fitted, ThresholdMove]:
    """The stream goes on with a new monitor. If this fails, it stays as it was."""
    require(fitted.detector, "A guard without a detector has no threshold to calibrate.")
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
        extras = {"measured": measure(fitted, feed.source, answer)}
        return Extracted.of(prepared, replace(answer or feed.source, extras=extras))

    batches = ((x, feed_of(x)) for x in prepared_batches(model, source, fitted.batch_size))
    first = list(islice(batches, math.ceil(_TRIED_ROWS / fitted.batch_size)))
    tried = [feed for _, feed in first if feed]
    with (stream.adapter or Adapter()).calibrating(tried, fitted.watcher):
        labelled = "label" in model.answers
        read = Extraction.of((extract(*batch) for batch in chain(first, batches)), labelled)
        labels = _labels(model, read)
        accuracy = _accuracy(model, labels, read.predictions)
        rows = _calibration_set(model, fitted, read, labels)
        new = rows.calibrated(fitted, _measured)
        revision = stream.adapter.revision if stream.adapter else 0
    assert new.threshold is not None and new.drift is not None
    stream.monitor, stream.calibrated_revision = DriftMonitor.on(new.drift), revision

    old = fitted.threshold
    flagged = rows.data.map(lambda signals: old(_measured(signals)[:, 0], signals)[1])
    low, high = old.scores[len(old.scores) // 4], old.scores[3 * len(old.scores) // 4]
    moved = (new.threshold.score - old.score) / (float(high - low) or 1.0)
    share = float(flagged.float().mean())
    return new, ThresholdMove(old.score, new.threshold.score, moved, share, accuracy)


def _measured(signals: Signals) -> Tensor:
    return signals.dense("measured")


def _labels(model: TappedModel, read: Extraction) -> Tensor:
    if not (model.classes and read.labels.present()):
        return torch.full_like(read.predictions, UNLABELLED if "label" in model.answers else 0)
    learnt = model.probe and not isinstance(model.probe, NamedProbe)
    return (read.labels.own_indices if learnt else read.labels.indices)(model.classes)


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


def _calibration_set(
    model: TappedModel, fitted: Fitted, read: Extraction, labels: Tensor
) -> CalibrationSet:
    """Of the groups that have no row that was fitted on."""
    assert fitted.rows is not None
    promise, earlier = fitted.promise, fitted.rows.fitted_digests.cpu()
    unseen = read.digests[~torch.isin(read.digests, earlier)].unique()
    _require_enough(len(unseen), promise, " besides duplicates, bad rows and those fitted on")
    groups, frequent = grouped(model, read, read.rows, promise)
    seen = torch.isin(read.digests[groups.rows], earlier)
    groups = groups[~torch.isin(groups.group, groups.group[seen])]
    require(groups.worth >= promise.rows_needed, too_few_groups("the data", read, groups, promise))

    def view(rows: Tensor) -> Reference:
        return completed(read.view(model, rows, labels))

    digests = torch.cat([read.digests, earlier])
    return CalibrationSet(view(groups.rows), groups, view(frequent.rows), frequent, digests, model)


def _require_enough(rows: int | None, promise: Promise, detail: str = "") -> None:
    require(
        rows is None or rows >= promise.rows_needed,
        f"There are {rows} rows{detail}, and promising {promise} needs {promise.rows_needed}. "
        "Add data, raise false_alarms or lower certainty.",
    )
