"""Reshaping the features or the head, and then taking the energy −LSE(z)."""

from torch import Tensor

from shiftguard.core import Head, Signals
from shiftguard.core.stats.products import linear
from shiftguard.detectors.base import Detector
from shiftguard.parts import fitted


class ReshapedEnergy(Detector):
    head: Head = fitted()

    def reshape(self, features: Tensor) -> Tensor:
        return features

    def forward(self, signals: Signals) -> Tensor:
        logits = linear(self.reshape(signals.features), self.head.weight, self.head.bias)
        return -logits.logsumexp(1)
