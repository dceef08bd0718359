"""The fitted parts of a guard, and the way of one batch through them."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from shiftguard.adapters import Adapter, Feed
from shiftguard.adapters.sampling import sampled
from shiftguard.calibration.drift import DriftMonitor
from shiftguard.calibration.lookout import Lookout
from shiftguard.calibration.threshold import Promise, Threshold
from shiftguard.detectors import Detector
from shiftguard.explanation import Token, top_tokens
from shiftguard.extraction import NOT_FINITE
from shiftguard.fitting import Census
from shiftguard.models import Need, TappedModel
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
    lookout: Lookout | None = fitted()
    drift: DriftMonitor | None = fitted()
    calibrated_revision: int | None = fitted(0)  # of the adapter, when the threshold was set

    @property
    def adapter_watches(self) -> bool:
        """The safe adapter has a monitor of its own, since it must work without a guard too."""
        return hasattr(self.adapter, "drift")

    @property
    def monitor(self) -> DriftMonitor | None:
        return getattr(self.adapter, "drift", self.drift)

    def needs(self, model: TappedModel) -> Collection[Need]:
        return self.detector.needs(model) if self.detector else ()

    def column_names(self, model: TappedModel) -> list[str]:
        names = ["logits"] if model.classes else []
        if names and (model.probe or model.task in (None, "classification")):
            multi_label = model.head and model.head.task != "classification"
            names += [] if multi_label else ["label", "confidence"]
        return names + (["score", "p_value", "unknown", "calibrated"] if self.detector else [])

    def signals(self, feed: Feed) -> Signals:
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
        feed = Feed(model, prepared.inputs, self.needs(model))
        signals = self.signals(feed)
        columns = self.columns(signals)
        observed = self._observe(feed, signals, columns)
        columns = {name: column.cpu() for name, column in columns.items()}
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
        return Judged(batch.sources, errors, texts, columns, explanations, observed)

    def watch(self, judged: Judged) -> Judged:
        """Shows a batch to the drift monitor. Unlike `judge`, it must see the batches in order."""
        if self.drift is None or judged.observed is None:
            return judged
        drifted = self.drift.update(judged.observed, len(judged.errors))
        calibrated = judged.columns["calibrated"]
        if len(drifted) != len(calibrated):  # only a sample was observed
            drifted = torch.tensor(self.drift.ongoing)
        return replace(judged, columns=judged.columns | {"calibrated": calibrated & ~drifted})

    def _observe(self, feed: Feed, signals: Signals, columns: dict[str, Tensor]) -> Tensor | None:
        """The monitor watches the unadapted model, or a cure would look like the drift's end."""
        if self.drift is None or self.lookout is None or self.detector is None:
            return None
        score = columns["score"]
        if self.adapter:
            sample = sampled(feed, self.drift.rows)
            if sample is None:
                return torch.empty(0, 0)
            feed = sample
            signals, score = feed.source, self.detector(feed.source)
        observed: Tensor = self.lookout(signals, score, feed.inputs)
        return observed[signals.finite() & ~score.isnan()].cpu()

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
