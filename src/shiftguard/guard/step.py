"""From a ready batch to the verdict's columns, as pure tensor code.

It reads nothing back to the host and changes no state, so that the eager path, the ONNX export and
`torch.compile(fullgraph=True)` all run this one function.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Inputs, Signals
from shiftguard.core.signals import HEATMAP
from shiftguard.feedback.estimate import top_classes
from shiftguard.guard.fitted import Fitted
from shiftguard.models import TappedModel
from shiftguard.models.by_sentence import SENTENCE_FACTS, text_sizes

Columns = dict[str, Tensor]

# What a row that could not be judged shows, and in which type.
UNJUDGED: dict[str, tuple[Any, torch.dtype]] = {
    "label": (-1, torch.int64),
    "confidence": (torch.nan, torch.float32),
    "logits": (torch.nan, torch.float32),
    "score": (torch.inf, torch.float32),
    "p_value": (0.0, torch.float64),
    "unknown": (True, torch.bool),
    "calibrated": (False, torch.bool),
    HEATMAP: (torch.nan, torch.float32),
}


def step(model: TappedModel, fitted: Fitted, inputs: Inputs) -> tuple[Signals, Columns]:
    """The unadapted model's signals and columns, with what the drift monitor is to see."""
    signals = model(inputs, fitted.needs(model))
    found = columns(fitted, signals)
    if fitted.projection:
        score = None if fitted.drift_detector else found.get("own_score", found["score"])
        found["observed"] = observe(fitted, signals, inputs, score)
    return signals, found


def columns(fitted: Fitted, signals: Signals, usable: Tensor | None = None) -> Columns:
    """The column "judged" is false where the output is not finite, or the row is not `usable`."""
    judged, found = signals.finite() if usable is None else signals.finite() & usable, {}
    more = _for_review(fitted, signals)
    if signals.logits is not None:
        found["logits"] = signals.logits
        found["label"] = signals.logits.argmax(1)
        found["confidence"] = signals.logits.softmax(1).amax(1)
    if fitted.detector and fitted.threshold:
        signals = fitted.with_heatmap(signals)
        found |= {HEATMAP: signals.dense(HEATMAP)} if fitted.detector.has_heatmap else {}
        own = fitted.detector.score(signals)
        found["score"] = fitted.taught(own, signals)
        more |= {"own_score": own} if fitted.lessons else {}
        found["p_value"], found["unknown"] = fitted.threshold(found["score"], signals)
        judged = judged & ~found["score"].isnan()
        if fitted.lengths and SENTENCE_FACTS in signals.extras:
            covered = fitted.lengths.covers(text_sizes(signals))
            if fitted.threshold.frequent:  # a stock phrase is normal whatever its length
                covered = covered | fitted.threshold.frequent(signals.features)
            more["covered"] = judged & covered
    return {name: _filled(name, x, judged) for name, x in found.items()} | more | {"judged": judged}


def _for_review(fitted: Fitted, signals: Signals) -> Columns:
    found = {}
    if "top" in fitted.more_columns and fitted.estimator:
        found["top"] = top_classes(signals.z, fitted.estimator.temperature)
    if "point" in fitted.more_columns:  # a guard of format 1 has no space
        points = fitted.space(signals) if fitted.space else F.normalize(signals.features, dim=1)
        found["point"] = points.half()
    return found


def observe(
    fitted: Fitted, signals: Signals, inputs: Inputs | None, score: Tensor | None = None
) -> Tensor:
    """What the drift monitor sees of unadapted rows. It skips those that are not finite."""
    assert fitted.projection is not None
    score = fitted.watcher.score(signals) if score is None else score
    score = score.where(signals.finite(), torch.nan)
    observed: Tensor = fitted.projection(fitted.as_fitted(signals), score, inputs)
    return observed


def _filled(name: str, column: Tensor, judged: Tensor) -> Tensor:
    if column.dtype == torch.bool:  # ONNX Runtime has no Where for booleans
        return column | ~judged
    judged = judged.to(column.device)  # p-values leave a device that has no float64
    return torch.where(judged.view(-1, *[1] * (column.ndim - 1)), column, UNJUDGED[name][0])
