"""Mahalanobis distances to the class means, under one shared covariance Σ.

    D_c = (h − μ_c)ᵀ Σ⁻¹ (h − μ_c)        s = min_c D_c

Lee et al., arXiv 1807.03888. The relative form (Ren et al., arXiv 2106.09022) subtracts the
distance under one Gaussian for all classes, and the ++ form (Müller and Hein, arXiv 2505.18032)
first scales h to unit length. Features are whitened once, so that all D_c are one product.
"""

from typing import Self

from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Reference, Signals
from shiftguard.core.stats.whitening import ridge, whitener
from shiftguard.detectors.base import Detector
from shiftguard.errors import UnsoundError
from shiftguard.parts import Fraction, Part, fitted


class Gaussians(Part, tag="gaussians"):
    """The squared distance to the nearest of some Gaussians with one covariance."""

    origin: Tensor  # [width]
    whitener: Tensor  # [width, rank]
    centres: Tensor  # [count, rank], whitened
    lengths: Tensor  # [count]: their squared lengths

    @classmethod
    def of(cls, means: Tensor, covariance: Tensor, ridge: float, like: Tensor) -> Self:
        origin, white = means.mean(0), whitener(covariance, ridge)
        centres = (means - origin) @ white
        parts = (origin, white, centres, centres.square().sum(1))
        return cls(*(part.to(like.dtype).contiguous() for part in parts))

    def forward(self, features: Tensor) -> Tensor:
        white = (features - self.origin) @ self.whitener
        nearest = self.lengths.addmm(white, self.centres.T, alpha=-2).argmin(1)
        # The expanded square finds the centre; it would cancel if it also gave the distance.
        return (white - self.centres[nearest]).square().sum(1)


def has_class_statistics(data: Reference) -> bool:
    """With hardly more rows than classes, there is no spread within classes to measure."""
    return len(data) >= 2 * len(data.labels.unique())


def _ridge(data: Reference, normalise: bool, shrinkage: float | None) -> float:
    stats = data.moments(normalise)
    if has_class_statistics(data):
        return ridge(stats.within, stats.rows - len(stats.counts), shrinkage)
    return ridge(stats.total, stats.rows - 1, shrinkage)


def gaussians(
    data: Reference, normalise: bool, shrinkage: float | None, by_class: bool
) -> Gaussians:
    # Both covariances get the same ridge; shrunk apart, their distances cannot be subtracted.
    stats, added = data.moments(normalise), _ridge(data, normalise, shrinkage)
    if by_class:
        return Gaussians.of(stats.class_means, stats.within, added, data.first.features)
    return Gaussians.of(stats.mean[None], stats.total, added, data.first.features)


class Mahalanobis(Detector):
    name = "mahalanobis"
    needs_head = False
    normalise: bool = False
    shrinkage: Fraction | None = None  # towards the identity; None estimates it, 0 is the paper's

    distance: Gaussians = fitted()

    def fit(self, data: Reference) -> Self:
        by_class = has_class_statistics(data)
        self.distance = data.shared(gaussians, self.normalise, self.shrinkage, by_class)
        return self

    def forward(self, signals: Signals) -> Tensor:
        distance: Tensor = self.distance(self._features(signals))
        return distance

    def _features(self, signals: Signals) -> Tensor:
        return F.normalize(signals.features, dim=1) if self.normalise else signals.features


class MahalanobisPlusPlus(Mahalanobis):
    name = "mahalanobis++"
    normalise: bool = True


class RelativeMahalanobis(Mahalanobis):
    """Without classes, the outliers give the second Gaussian (Ren et al., arXiv 2209.15558)."""

    name = "relative-mahalanobis"

    background: Gaussians = fitted()

    def fit(self, data: Reference) -> Self:
        if has_class_statistics(data) and len(data.labels.unique()) > 1:
            self.background = data.shared(gaussians, self.normalise, self.shrinkage, False)
        elif data.outliers and len(data.outliers) > 1:
            other = data.outliers.moments(self.normalise)
            own = _ridge(data, self.normalise, self.shrinkage)
            added = max(own, ridge(other.total, other.rows - 1, self.shrinkage))
            self.background = Gaussians.of(
                other.mean[None], other.total, added, data.first.features
            )
        else:
            raise UnsoundError(
                f"{self.name} needs two or more classes with a few rows each, or else `outliers`. "
                "Add them, or choose mahalanobis++."
            )
        return super().fit(data)

    def forward(self, signals: Signals) -> Tensor:
        features = self._features(signals)
        difference: Tensor = self.distance(features) - self.background(features)
        return difference
