"""The fitted parts of a guard, and the way of one batch through them."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from shiftguard.adapters import Adapter, Feed
from shiftguard.calibration.threshold import Promise, Threshold
from shiftguard.detectors import Detector
from shiftguard.explanation import Token, top_tokens
from shiftguard.extraction import NOT_FINITE
from shiftguard.fitting import Census
from shiftguard.models import Inputs, Need, TappedModel
from shiftguard.models.preprocessing import Prepared, with_errors
from shiftguard.parts import Part, fitted
from shiftguard.signals import Signals
from shiftguard.verdict import Judged


class Pipeline(Part):
    """data → adapter(model) → signals → detector → threshold"""

    detector: Detector | None
    adapter: Adapter | None
    promise: Promise
    batch_size: int

    threshold: Threshold | None = fitted()
    census: Census | None = fitted()
    calibrated_revision: int | None = fitted(0)  # of the adapter, when the threshold was set

    def needs(self, model: TappedModel) -> Collection[Need]:
        return self.detector.needs(model) if self.detector else ()

    def column_names(self, model: TappedModel) -> list[str]:
        names = ["logits"] if model.classes else []
        if names and (model.probe or model.task in (None, "classification")):
            multi_label = model.head and model.head.task != "classification"
            names += [] if multi_label else ["label", "confidence"]
        return names + (["score", "p_value", "unknown", "calibrated"] if self.detector else [])

    def signals(self, model: TappedModel, inputs: Inputs) -> Signals:
        feed = Feed(model, inputs, self.needs(model))
        if self.adapter is None:
            return feed.source
        signals: Signals = self.adapter(feed)
        return replace(signals, extras=feed.source.extras) if feed.needs else signals

    def judge(self, model: TappedModel, prepared: Prepared) -> Judged:
        batch, errors = prepared.batch, prepared.errors
        texts = None
        if model.modality == "text" and isinstance(batch.items, list | tuple):
            texts = [item if isinstance(item, str) else None for item in batch.items]
        explained = texts is not None and self.detector is not None and self.detector.explains
        explanations: list[list[Token] | None] | None = [None] * len(batch) if explained else None
        if prepared.inputs is None:
            return Judged(batch.sources, errors, texts, explanations=explanations)
        signals = self.signals(model, prepared.inputs)
        columns = {name: x.cpu() for name, x in self.columns(signals).items()}
        finite = columns.pop("finite")
        if explanations is not None:
            explanations = self._explain(prepared, signals, columns["unknown"] & finite)
        if "score" in columns:
            revision = self.adapter.revision if self.adapter else 0
            holds = revision is not None and revision == self.calibrated_revision
            columns["calibrated"] = torch.full_like(finite, holds)
        if not finite.all():
            errors = with_errors(errors, ~finite, NOT_FINITE)
            columns = {name: column[finite] for name, column in columns.items()}
        return Judged(batch.sources, errors, texts, columns, explanations)

    def _explain(
        self, prepared: Prepared, signals: Signals, flagged: Tensor
    ) -> list[list[Token] | None]:
        batch, inputs = prepared.batch, prepared.inputs
        assert self.detector is not None and inputs is not None
        if inputs.offsets is None or not flagged.any():
            return [None] * len(batch)
        judged = torch.tensor([row for row, error in enumerate(prepared.errors) if not error])
        rows = judged[flagged].tolist()
        contributions = self.detector.explain(signals[flagged.to(signals.features.device)])
        tokens = top_tokens(contributions, inputs[flagged], [str(batch.items[row]) for row in rows])
        return list(map(dict(zip(rows, tokens, strict=True)).get, range(len(batch))))

    def columns(self, signals: Signals) -> dict[str, Tensor]:
        """Pure tensor code, which is also what an exported graph computes."""
        columns = {"finite": signals.finite()}
        if signals.logits is not None:
            columns["logits"] = signals.logits
            columns["label"] = signals.logits.argmax(1)
            columns["confidence"] = signals.logits.softmax(1).amax(1)
        if self.detector and self.threshold:
            columns["score"] = score = self.detector(signals)
            columns["p_value"], columns["unknown"] = self.threshold(score)
            columns["finite"] &= ~score.isnan()
        return columns
