"""A new threshold and drift monitor for a fitted pipeline, from new normal data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from shiftguard.adapters import Adapter, Feed
from shiftguard.calibration.drift import DriftMonitor
from shiftguard.calibration.threshold import Promise, Threshold
from shiftguard.data import Source
from shiftguard.errors import require
from shiftguard.extraction import Extraction, extract, first_occurrences, prepared_batches
from shiftguard.fitting import warn_of_skipped
from shiftguard.models import Inputs, TappedModel
from shiftguard.models.preprocessing import Prepared
from shiftguard.pipeline import Pipeline
from shiftguard.signals import Signals


def recalibrate(
    pipeline: Pipeline, model: TappedModel, source: Source, get_ready: Callable[[Inputs], None]
) -> None:
    detector, census, adapter = pipeline.detector, pipeline.census, pipeline.adapter
    require(detector, "A guard without a detector has no threshold to calibrate.")
    assert detector is not None and census is not None
    _require_enough(source.size, pipeline.promise)
    watcher: Any = adapter if pipeline.adapter_watches else pipeline

    def measure(prepared: Prepared) -> Signals:
        """The score through the adapter, and what the monitor sees without it."""
        assert prepared.inputs is not None and detector is not None
        get_ready(prepared.inputs)
        feed = Feed(model, prepared.inputs, pipeline.needs(model))
        score = detector(pipeline.signals(feed))
        observed = watcher.lookout(feed.source, watcher.detector(feed.source) if adapter else score)
        return replace(feed.source, extras={"score": score, "observed": observed})

    extraction = Extraction()
    with _frozen(adapter or Adapter()):
        batches = prepared_batches(model, source, pipeline.batch_size)
        rows = extraction.add(source, (extract(prepared, measure) for prepared in batches))
    digests = extraction.digests
    rows = rows[first_occurrences(digests) & ~torch.isin(digests, census.fitted_digests.cpu())]
    _require_enough(
        len(rows), pipeline.promise, " besides duplicates, bad rows and those fitted on"
    )
    warn_of_skipped(extraction)

    scores, observed = (
        torch.cat([chunk.dense(name) for chunk in extraction.store.chunks(rows)])
        for name in ("score", "observed")
    )
    pipeline.threshold = Threshold.fit(scores.to(model.device), pipeline.promise)
    classes = len(watcher.drift.usual_classes)
    watcher.drift = DriftMonitor.fit(observed, extraction.predictions[rows], classes)
    if pipeline.adapter_watches:
        watcher.settle()
        pipeline.calibrated_revision = watcher.revision
    else:
        with _frozen(adapter or Adapter()):
            pipeline.calibrated_revision = adapter.revision if adapter else 0


def _require_enough(rows: int | None, promise: Promise, detail: str = "") -> None:
    require(
        rows is None or rows >= promise.rows_needed,
        f"There are {rows} rows{detail}, and promising {promise} needs {promise.rows_needed}. "
        "Add data, raise false_alarms or lower certainty.",
    )


@contextmanager
def _frozen(adapter: Adapter) -> Iterator[None]:
    was_frozen, adapter.frozen = adapter.frozen, True
    try:
        yield
    finally:
        adapter.frozen = was_frozen
