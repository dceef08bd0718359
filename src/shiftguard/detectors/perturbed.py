"""Detectors that nudge the input along a gradient and run the model again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from shiftguard.detectors.base import Detector, require_non_negative
from shiftguard.detectors.logits import log_odds_against
from shiftguard.detectors.reference import Reference
from shiftguard.detectors.shaping import sharpening
from shiftguard.errors import UnsoundError
from shiftguard.models import Head, Need, Run, TappedModel
from shiftguard.parts import NonNegative, Percentile, Positive, fitted
from shiftguard.signals import Column, Signals


def _require_continuous(inputs_are: bool, method: str) -> None:
    if not inputs_are:
        raise UnsoundError(f"{method} perturbs its inputs, and token ids cannot be. Choose auto.")


def _input_gradient(run: Run, objective: Callable[[Tensor], Tensor], method: str) -> Tensor:
    """The gradient of each row's top `objective(logits)`."""
    _require_continuous(run.inputs.main.is_floating_point(), method)
    with torch.enable_grad():
        values = run.inputs.main.detach().requires_grad_()
        logits = run.model.run(run.inputs.with_main(values)).signals.z
        top = objective(logits).gather(1, logits.argmax(1, keepdim=True))
        return torch.autograd.grad(top.sum(), values)[0]


def _signals_after(run: Run, step: Tensor) -> Signals:
    return run.model.run(run.inputs.with_main(run.inputs.main + step)).signals


@dataclass(frozen=True)
class OdinLogits(Need):
    uses_logits = True
    temperature: float
    epsilon: float

    def read(self, run: Run) -> Mapping[str, Column]:
        slope = _input_gradient(run, lambda z: (z / self.temperature).log_softmax(1), "odin")
        return {str(self): _signals_after(run, self.epsilon * slope.sign()).z}


class ODIN(Detector):
    """Liang, Li and Srikant, arXiv 1706.02690.

    x' = x + ε·sign ∇ log softmax(z / T)_ŷ        s = −max softmax(z(x') / T), as log odds
    """

    name = "odin"
    extra_passes = True
    temperature: Positive = 1000.0
    epsilon: NonNegative = 0.006  # in input units: the paper's 0.0014 over a std of 0.23

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        _require_continuous(model.modality != "text", self.name)
        return (OdinLogits(self.temperature, self.epsilon),)

    def forward(self, signals: Signals) -> Tensor:
        logits = signals.dense(str(OdinLogits(self.temperature, self.epsilon)))
        # At such a temperature the classes differ in the fourth digit.
        return log_odds_against(logits.double() / self.temperature).to(logits.dtype)


@dataclass(frozen=True)
class NudgedFeatures(Need):
    """The features after a push on the twentieth of the input that matters least."""

    uses_logits = True

    def read(self, run: Run) -> Mapping[str, Column]:
        slope = _input_gradient(run, lambda logits: logits, "adascale").flatten(1)
        least = slope.abs().topk(max(1, slope.shape[1] // 20), largest=False, sorted=False).indices
        step = torch.zeros_like(slope).scatter(1, least, 0.5 * slope.gather(1, least).sign())
        return {"nudged": _signals_after(run, step.view(run.inputs.main.shape)).features}


class AdaScale(Detector):
    """SCALE with a percentile for each row, lower where the top features are less stable
    (Regmi, arXiv 2503.08023). Variant "a" scales the features, and "l" the logits."""

    name = "adascale"
    extra_passes = True
    variant: Literal["a", "l"] = "a"
    percentiles: tuple[Percentile, Percentile] = (75.0, 85.0)

    head: Head = fitted()
    normal_instability: Tensor = fitted()

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        _require_continuous(model.modality != "text", self.name)
        return (NudgedFeatures(),)

    def fit(self, data: Reference) -> Self:
        require_non_negative(data, self.name)
        self.head = data.linear_head()
        self.normal_instability = data.sample(5000).map(_instability).sort().values
        return self

    def forward(self, signals: Signals) -> Tensor:
        (low, high), normal = self.percentiles, self.normal_instability
        share_below = torch.searchsorted(normal, _instability(signals), right=True) / len(normal)
        percentile = low + (1 - share_below) * (high - low)
        features, width = signals.features.relu(), signals.features.shape[1]
        kept = (width - (width * percentile / 100).round()).long().clamp_min(1)
        running = features.sort(descending=True).values.cumsum(1)
        ratio = sharpening(features, running.gather(1, kept[:, None] - 1))
        if self.variant == "l":
            return -(signals.z * ratio.square()).logsumexp(1)
        logits: Tensor = self.head(signals.features * ratio.exp())
        return -logits.logsumexp(1)


def _instability(signals: Signals) -> Tensor:
    width = signals.features.shape[1]
    top, where = signals.features.topk(max(1, width // 20))
    nudged = signals.dense("nudged").gather(1, where)
    return 10 * (nudged - top)[:, : max(1, width // 100)].abs().sum(1) + nudged.relu().sum(1)
