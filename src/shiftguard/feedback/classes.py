"""Teaching a probe from reviewed rows, without the data that it was learnt from."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Column, Head, Ragged, Signals
from shiftguard.detectors import Detector
from shiftguard.detectors._shared.wrapper import Wrapper
from shiftguard.models import Need, Run, TappedModel

LEAST_EXAMPLES = 5
_LENGTH = 10.0  # of the features, as in `fit_probe`
_NEW_CLASS_WEIGHT = 2.0  # times a usual class's: its few rows show only a part of it
_HEAD_START = 1.0  # logits, for a new class: its other rows will score lower than its examples
_STEPS = 40


def taught_probe(
    first: Head, retained: Tensor, reviewed: Tensor, labels: Tensor, count: int
) -> Head:
    """Logistic regression that goes on from the `first` probe, on both sets of features.

    The retained rows are to keep their probabilities. Only the new classes, and those of reviewed
    rows that it gets wrong, are changed. It then has `count` classes.
    """
    from scipy.optimize import minimize

    known, retained, reviewed = first.classes, retained.to(first.weight), reviewed.to(first.weight)
    wrong = labels[first(reviewed).argmax(1) != labels]
    free = torch.cat([wrong, torch.arange(known, count)]).unique()
    if not len(free):
        return first
    features = torch.cat([retained, reviewed])
    logits = F.pad(first(features), (0, count - known))
    fixed = logits.index_fill(1, free, -1e9).logsumexp(1, keepdim=True)
    logits = torch.cat([logits[:, free], fixed], 1)  # the other classes count as one
    soft = F.pad(first(retained).softmax(1), (0, count - known))
    targets = torch.cat([soft[:, free], (labels[:, None] == free).to(soft)])
    targets = F.pad(targets, (0, 1)) + F.pad(1 - targets.sum(1, keepdim=True), (len(free), 0))
    balanced = (_NEW_CLASS_WEIGHT * len(retained) / known / labels.bincount()[labels]).clamp(1, 20)
    weights = F.pad(balanced.where(labels >= known, 1), (len(retained), 0), value=1)[:, None]
    mean = retained.mean(0)
    scale = _LENGTH / (retained - mean).square().sum(1).mean().sqrt().clamp_min(1e-30)
    inputs = F.pad((features - mean) * scale, (0, 1), value=_LENGTH)

    def loss(flat: Any) -> tuple[float, Any]:
        change = torch.from_numpy(flat).to(inputs).view(len(free), -1)
        log_p = (logits + F.pad(inputs @ change.T, (0, 1))).log_softmax(1)
        slope = (weights * (log_p.exp() - targets))[:, :-1].T @ inputs + change
        value = change.square().sum() / 2 - (weights * targets * log_p.clamp_min(-1e4)).sum()
        return float(value), slope.flatten().double().numpy()

    start = np.zeros(len(free) * inputs.shape[1])
    found = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": _STEPS}).x
    change = torch.from_numpy(found).to(inputs).view(len(free), -1)
    weight = F.pad(first.weight, (0, 0, 0, count - known)).index_add(
        0, free, scale * change[:, :-1]
    )
    shift = _LENGTH * change[:, -1] - scale * change[:, :-1] @ mean + _HEAD_START * (free >= known)
    return replace(
        first, weight=weight, bias=F.pad(first.bias, (0, count - known)).index_add(0, free, shift)
    )


@dataclass(frozen=True)
class _OfFirstProbe(Need):
    uses_logits = True
    need: Need
    first: Head

    @property
    def gradients(self) -> bool:  # type: ignore[override]
        return self.need.gradients

    def recorded_layers(self) -> tuple[str, ...]:
        return self.need.recorded_layers()

    def read(self, run: Run) -> Mapping[str, Column]:
        model = copy.copy(run.model)
        model.probe = self.first
        with torch.enable_grad():
            signals = replace(run.signals, logits=self.first(run.signals.features))
        return self.need.read(replace(run, model=model, signals=signals))


class OnFirstProbe(Wrapper, tag="on-first-probe"):
    """A fitted detector that goes on reading the logits of the probe that it was fitted with."""

    first: Head
    change: Head  # of the first probe's classes

    @classmethod
    def of(cls, detector: Detector, first: Head, probe: Head) -> "OnFirstProbe":
        own = detector.detector if isinstance(detector, cls) else detector
        change = Head(
            probe.weight[: first.classes] - first.weight, probe.bias[: first.classes] - first.bias
        )
        return cls(own, first, change)

    def as_fitted(self, signals: Signals) -> Signals:
        """By difference, since an adapter may have changed the logits too."""
        if signals.logits is None:
            return signals
        logits = signals.logits[:, : self.first.classes] - self.change(signals.features)
        return replace(signals, logits=logits)

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        needs = self.detector.needs(model.with_probe(self.first, None))
        return tuple(_OfFirstProbe(x, self.first) if x.uses_logits else x for x in needs)

    def forward(self, signals: Signals) -> Tensor:
        return self.detector.score(self.as_fitted(signals))

    def contributions(self, signals: Signals) -> dict[str, Tensor]:
        return self.detector.contributions(self.as_fitted(signals))

    def explain(self, signals: Signals) -> Ragged:
        return self.detector.explain(self.as_fitted(signals))
