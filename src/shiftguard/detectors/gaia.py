"""GAIA."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor, nn

from shiftguard.core import Column, Head, Reference, Signals, widen
from shiftguard.detectors.base import Detector, require_non_negative
from shiftguard.errors import UnsoundError
from shiftguard.models import Need, Run, TappedModel
from shiftguard.parts import fitted

Variant = Literal["a", "z"]


@dataclass(frozen=True)
class Attribution(Need):
    gradients = True
    uses_logits = True
    layers: tuple[str, ...]
    variant: Variant
    key: str

    def recorded_layers(self) -> tuple[str, ...]:
        return self.layers

    def read(self, run: Run) -> Mapping[str, Column]:
        outputs = [call.output for path in self.layers for call in run.calls.get(path, ())]
        with torch.enable_grad():
            source = run.signals.features if self.variant == "a" else run.signals.z.max(1).values
            slopes = torch.autograd.grad(
                source.sum(), outputs, retain_graph=True, materialize_grads=True
            )
        maps = slopes if self.variant == "a" else (slope != 0 for slope in slopes)
        channels = torch.cat([widen(x)[..., None].flatten(2).mean(2) for x in maps], 1)
        return {self.key: channels.square().mean(1).to(run.signals.features.dtype)}


class GAIA(Detector):
    """GAIA: abnormal gradients at the normalisation layers.

    Chen et al., "GAIA: Delving into Gradient-based Attribution Abnormality for Out-of-distribution
    Detection", arXiv 2311.09620. With A the output of a layer, and avg a mean over the positions of
    one channel:

        GAIA-Z:  s = mean over channels of (avg [∂z_ŷ/∂A ≠ 0])²
        GAIA-A:  s = mean over channels of (avg ∂Σh/∂A)²  /  mean |∂(Σ_c log p_c)/∂h|

    The authors take the divisor's gradient at the last feature map. With average pooling that is
    the same up to a constant, and ours needs no second backward pass.

    Args:
        variant: "a" or "z". Default "a".
        layers: Module paths. By default all BatchNorm2d and GroupNorm layers for "z", and the later
            half of them for "a".

    Raises:
        UnsoundError: The model has no such layers, or "z" gets signed features.
    """

    name = "gaia"
    extra_passes = True
    variant: Variant = "a"
    layers: tuple[str, ...] = ()

    head: Head = fitted()

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        kinds = nn.BatchNorm2d | nn.GroupNorm
        norms = [path for path, layer in model.module.named_modules() if isinstance(layer, kinds)]
        if not norms:
            raise UnsoundError("gaia needs BatchNorm2d or GroupNorm layers. Choose auto.")
        default = norms if self.variant == "z" else norms[len(norms) // 2 :]
        return (Attribution(self.layers or tuple(default), self.variant, str(self)),)

    def fit(self, data: Reference) -> Self:
        if self.variant == "z":  # it counts the exact zeros that only a ReLU makes
            require_non_negative(data, "gaia's variant z")
        self.head = data.linear_head()
        return self

    def forward(self, signals: Signals) -> Tensor:
        inner = signals.dense(str(self))
        if self.variant == "z":
            return inner
        outer = (1 - self.head.classes * signals.z.softmax(1)) @ self.head.weight
        return inner / outer.abs().mean(1).clamp_min(1e-30)
