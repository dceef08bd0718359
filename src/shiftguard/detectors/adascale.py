"""AdaSCALE."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from shiftguard.core import Column, Head, Reference, Signals
from shiftguard.detectors._shared.perturbation import (
    input_gradient,
    require_continuous,
    signals_after,
)
from shiftguard.detectors._shared.shaping import sharpening
from shiftguard.detectors.base import Detector, require_non_negative
from shiftguard.models import Need, Run, TappedModel
from shiftguard.parts import Percentile, fitted


@dataclass(frozen=True)
class NudgedFeatures(Need):
    """The features after a push on the twentieth of the input that matters least."""

    uses_logits = True

    def read(self, run: Run) -> Mapping[str, Column]:
        slope = input_gradient(run, lambda logits: logits, "adascale").flatten(1)
        least = slope.abs().topk(max(1, slope.shape[1] // 20), largest=False, sorted=False).indices
        step = torch.zeros_like(slope).scatter(1, least, 0.5 * slope.gather(1, least).sign())
        return {"nudged": signals_after(run, step.view(run.inputs.main.shape)).features}


class AdaScale(Detector):
    """AdaSCALE: SCALE with a percentile q for each row, lower where the features are unstable.

    Regmi, "AdaSCALE: Adaptive Scaling for OOD Detection", arXiv 2503.08023.

        Ω = 10·Σ_{top 1%} |h° − h| + Σ_{top 5%} relu(h°)
        q = q_min + (1 − F(Ω))·(q_max − q_min)        r = Σh / (the sum of h above its percentile q)
        s = −LSE(W·exp(r)·h + b),  or  s = −LSE(r²·z)

    h° is h after a push on the twentieth of the input that matters least, and F is the distribution
    of Ω on in-distribution rows. It costs a backward and a second forward pass.

    Args:
        variant: "a" scales the features, and "l" the logits. Default "a".
        percentiles: q_min and q_max. Default (75, 85).

    Raises:
        UnsoundError: The inputs are token ids, or the features are signed, as a transformer's are.
    """

    name = "adascale"
    extra_passes = True
    variant: Literal["a", "l"] = "a"
    percentiles: tuple[Percentile, Percentile] = (75.0, 85.0)

    head: Head = fitted()
    normal_instability: Tensor = fitted()

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        require_continuous(model.modality.continuous, self.name)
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
