"""One batch, from the model's inputs to its place in a verdict."""

from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from shiftguard.adapters import Feed
from shiftguard.core import Signals
from shiftguard.core.transfers import on_the_host
from shiftguard.data.prepared import Prepared
from shiftguard.guard.captured import replayed
from shiftguard.guard.extraction import NOT_FINITE
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.step import Columns, columns, step
from shiftguard.guard.stream import Stream
from shiftguard.guard.verdict import Judged
from shiftguard.modalities.base import with_errors
from shiftguard.models import TappedModel


def judge(model: TappedModel, fitted: Fitted, prepared: Prepared) -> Judged:
    """By the unadapted model. It touches no stream, so threads and ranks may do it side by side."""
    if prepared.inputs is None:
        return _judged(model, fitted, prepared, None)
    signals, found = None, replayed(model, fitted, prepared.inputs)
    if found is None:
        signals, found = step(model, fitted, prepared.inputs)
    if "observed" in found:
        found["digests"] = prepared.inputs.digests()
    return _judged(model, fitted, prepared, (signals, found))


def watch(stream: Stream, judged: Judged) -> Judged:
    """Shows the result of `judge` to the stream, which must see the batches in order."""
    if stream.monitor is None or not judged.columns:
        return judged
    observed, digests, flagged = (judged.columns.get(x) for x in ("observed", "digests", "unknown"))
    assert observed is not None and digests is not None
    drifted = stream.monitor.update(observed, len(judged.errors), digests, flagged)
    return _marked(judged, stream, drifted)


def judge_adapted(model: TappedModel, fitted: Fitted, stream: Stream, prepared: Prepared) -> Judged:
    if prepared.inputs is None:
        return _judged(model, fitted, prepared, None)
    feed = Feed(model, prepared.inputs, fitted.needs(model))
    signals, drifted = stream.adapt(fitted, feed, len(prepared.errors))
    judged = _judged(model, fitted, prepared, (signals, columns(fitted, signals)))
    return _marked(judged, stream, drifted)


def _marked(judged: Judged, stream: Stream, drifted: Tensor) -> Judged:
    covered = judged.columns.get("covered", judged.columns["judged"])
    calibrated = covered & ~drifted & stream.keeps_promise
    return replace(judged, columns=judged.columns | {"calibrated": calibrated})


def _judged(
    model: TappedModel,
    fitted: Fitted,
    prepared: Prepared,
    result: tuple[Signals | None, Columns] | None,
) -> Judged:
    batch, ran = prepared.batch, [error is None for error in prepared.errors]
    texts, detector = model.modality.texts(batch.items), fitted.detector
    explanations = [None] * len(batch) if texts and detector and detector.explains else None
    if result is None or prepared.inputs is None:
        return Judged(batch.sources, prepared.errors, ran, texts, explanations)
    signals, found = result[0], result[1] if model.device.type == "cpu" else on_the_host(result[1])
    if (
        texts
        and signals
        and detector
        and explanations
        and (flagged := found["unknown"] & found["judged"]).any()
    ):
        rows = torch.tensor(list(compress(range(len(ran)), ran)))[flagged].tolist()
        chosen = signals if flagged.all() else signals[flagged.to(signals.features.device)]
        contributions = detector.explain(chosen)
        parts = model.modality.explain(
            contributions, prepared.inputs[flagged], [texts[row] for row in rows]
        )
        explanations = list(map(dict(zip(rows, parts, strict=True)).get, range(len(batch))))
    errors = with_errors(prepared.errors, ~found["judged"], NOT_FINITE)
    return Judged(batch.sources, errors, ran, texts, explanations, found)
