"""Detectors that reshape the features or the head, and then take the energy −LSE(z)."""

from typing import Literal, Self

import numpy as np
from torch import Tensor

from shiftguard.detectors.base import Detector, require_non_negative
from shiftguard.detectors.reference import Reference
from shiftguard.detectors.shaping import ash, feature_percentile, kept_count, sharpening
from shiftguard.models import Head
from shiftguard.parts import Percentile, fitted
from shiftguard.signals import Signals


class ReshapedEnergy(Detector):
    head: Head = fitted()

    def reshape(self, features: Tensor) -> Tensor:
        return features

    def forward(self, signals: Signals) -> Tensor:
        logits: Tensor = self.head(self.reshape(signals.features))
        return -logits.logsumexp(1)


class ReAct(ReshapedEnergy):
    """Clips the features at a percentile of normal ones (Sun, Guo and Li, arXiv 2111.12797)."""

    name = "react"
    percentile: Percentile = 90.0

    ceiling: Tensor = fitted()

    def fit(self, data: Reference) -> Self:
        self.head = data.linear_head()
        self.ceiling = data.shared(feature_percentile, self.percentile)
        return self

    def reshape(self, features: Tensor) -> Tensor:
        return features.minimum(self.ceiling)


class ASH(ReshapedEnergy):
    """Keeps each row's largest features (Djurisic et al., arXiv 2209.09858): ASH-P as they are,
    ASH-B made equal, and ASH-S times exp(σ_all / σ_top)."""

    name = "ash"
    variant: Literal["p", "b", "s"] = "s"
    percentile: Percentile = 65.0

    def fit(self, data: Reference) -> Self:
        require_non_negative(data, self.name)
        self.head = data.linear_head()
        return self

    def reshape(self, features: Tensor) -> Tensor:
        return ash(features, self.percentile, self.variant)


class Scale(ReshapedEnergy):
    """ASH-S's factor, with nothing pruned (Xu et al., arXiv 2310.00227)."""

    name = "scale"
    percentile: Percentile = 85.0

    def fit(self, data: Reference) -> Self:
        require_non_negative(data, self.name)
        self.head = data.linear_head()
        return self

    def reshape(self, features: Tensor) -> Tensor:
        top = features.topk(kept_count(features.shape[1], self.percentile), sorted=False).values
        return features * sharpening(features, top.sum(1, keepdim=True)).exp()


class DICE(ReshapedEnergy):
    """Keeps the weights that add most to normal logits (Sun and Li, arXiv 2111.09805)."""

    name = "dice"
    percentile: Percentile = 90.0

    def fit(self, data: Reference) -> Self:
        require_non_negative(data, self.name)
        head = data.linear_head()
        contribution = head.weight * data.mean()
        cut = float(np.percentile(contribution.cpu().numpy(), self.percentile))
        self.head = Head(head.weight * (contribution > cut), head.bias)
        return self
