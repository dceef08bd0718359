"""Reshaping the features or the head, and then taking the energy −LSE(z)."""

from torch import Tensor

from shiftguard.core import Head, Signals
from shiftguard.detectors.base import Detector
from shiftguard.parts import fitted


class ReshapedEnergy(Detector):
    head: Head = fitted()

    def reshape(self, features: Tensor) -> Tensor:
        return features

    def forward(self, signals: Signals) -> Tensor:
        logits: Tensor = self.head(self.reshape(signals.features))
        return -logits.logsumexp(1)
