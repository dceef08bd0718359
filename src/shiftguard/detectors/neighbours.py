"""Detectors that compare a row with a bounded bank of unit-length normal features."""

import math
from typing import Self

from torch import Tensor
from torch.nn import functional as F

from shiftguard.detectors.base import Detector
from shiftguard.detectors.reference import Reference
from shiftguard.errors import UnsoundError
from shiftguard.parts import Count, fitted
from shiftguard.signals import Signals
from shiftguard.stats.neighbours import top_products


def _bank(data: Reference, size: int) -> Tensor:
    return data.sample(size).map(lambda signals: F.normalize(signals.features, dim=1))


def _neighbours(k: int | None, most: int, data: Reference, bank: Tensor) -> int:
    """The papers' k suits thousands of rows a class. With fewer, it would reach other classes."""
    per_class = len(bank) / len(data.labels.unique())
    return min(len(bank), k or min(most, math.ceil(per_class / 20)))


class KNN(Detector):
    """The distance to the k-th nearest normal feature (Sun et al., arXiv 2204.06507)."""

    name = "knn"
    needs_head = False
    k: Count | None = None  # by default a twentieth of a class, up to 50
    bank_size: Count = 20_000

    bank: Tensor = fitted()
    neighbours: int = fitted()

    def fit(self, data: Reference) -> Self:
        self.bank = data.shared(_bank, self.bank_size)
        self.neighbours = _neighbours(self.k, 50, data, self.bank)
        return self

    def forward(self, signals: Signals) -> Tensor:
        cosines = top_products(F.normalize(signals.features, dim=1), self.bank, self.neighbours)
        return (2 - 2 * cosines.amin(1)).clamp_min(0).sqrt()


class NNGuide(Detector):
    """Energy, guided by confident neighbours (Park, Jung and Teoh, arXiv 2309.14888).

    s = −LSE(z) · the mean of the k largest LSE(z_i)·cos(h_i, h)
    """

    name = "nnguide"
    k: Count | None = None  # by default a twentieth of a class, up to 10
    bank_size: Count = 20_000

    bank: Tensor = fitted()
    neighbours: int = fitted()

    def fit(self, data: Reference) -> Self:
        confidence = data.sample(self.bank_size).map(lambda signals: signals.z.logsumexp(1))
        if (confidence <= 0).float().mean() > 0.01:
            raise UnsoundError(
                "nnguide multiplies by the logits' log-sum-exp, which must be positive and is not "
                "for this model. Choose knn."
            )
        self.bank = data.shared(_bank, self.bank_size) * confidence[:, None]
        self.neighbours = _neighbours(self.k, 10, data, self.bank)
        return self

    def forward(self, signals: Signals) -> Tensor:
        guides = top_products(F.normalize(signals.features, dim=1), self.bank, self.neighbours)
        return -signals.z.logsumexp(1) * guides.mean(1)
