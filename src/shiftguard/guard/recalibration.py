"""A new threshold and drift reference for a fitted guard, from new in-distribution data."""

from dataclasses import replace

import torch

from shiftguard.adapters import Adapter, Feed
from shiftguard.calibration.threshold import Promise, Threshold
from shiftguard.data import Source
from shiftguard.data.prepared import Prepared
from shiftguard.drift.monitor import DriftMonitor
from shiftguard.drift.reference import DriftReference
from shiftguard.errors import require
from shiftguard.guard.extraction import Extracted, Extraction, first_occurrences, prepared_batches
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.step import observe
from shiftguard.guard.stream import Stream
from shiftguard.models import TappedModel


def recalibrate(model: TappedModel, fitted: Fitted, stream: Stream, source: Source) -> Fitted:
    """The stream goes on with a new monitor. If this fails, it stays as it was."""
    detector, adapter = fitted.detector, stream.adapter or Adapter()
    require(detector, "A guard without a detector has no threshold to calibrate.")
    assert detector is not None and fitted.rows is not None and fitted.drift is not None
    _require_enough(source.size, fitted.promise)

    def measure(prepared: Prepared) -> Extracted:
        """The score through the adapter, and what the monitor sees without it."""
        if prepared.inputs is None:
            return Extracted.of(prepared, None)
        stream.bind(model, prepared.inputs)
        feed = Feed(model, prepared.inputs, fitted.needs(model))
        score = detector(stream.adapted(feed) if stream.adapter else feed.source)
        observed = observe(
            fitted, feed.source, None, None if stream.adapter or fitted.drift_detector else score
        )
        extras = {"score": score, "observed": observed}
        return Extracted.of(prepared, replace(feed.source, extras=extras))

    was_frozen, adapter.frozen = adapter.frozen, True
    try:
        read = Extraction.of(map(measure, prepared_batches(model, source, fitted.batch_size)))
        unseen = ~torch.isin(read.digests, fitted.rows.fitted_digests.cpu())
        rows = read.rows[first_occurrences(read.digests) & unseen]
        _require_enough(
            len(rows), fitted.promise, " besides duplicates, bad rows and those fitted on"
        )
        adapter.settle()
        stream.calibrated_revision = adapter.revision if stream.adapter else 0
    finally:
        adapter.frozen = was_frozen
    scores, observed = (
        torch.cat([chunk.dense(name) for chunk in read.store.chunks(rows)])
        for name in ("score", "observed")
    )
    drift = DriftReference.fit(observed, read.predictions[rows], len(fitted.drift.class_counts))
    stream.monitor = DriftMonitor.on(drift)
    threshold = Threshold.fit(scores.to(model.device), fitted.promise)
    return replace(fitted, threshold=threshold, drift=drift, stream_name=None)


def _require_enough(rows: int | None, promise: Promise, detail: str = "") -> None:
    require(
        rows is None or rows >= promise.rows_needed,
        f"There are {rows} rows{detail}, and promising {promise} needs {promise.rows_needed}. "
        "Add data, raise false_alarms or lower certainty.",
    )
