"""ReAct."""

from typing import Self

from torch import Tensor

from shiftguard.core import Reference
from shiftguard.detectors._shared.reshaped_energy import ReshapedEnergy
from shiftguard.detectors._shared.shaping import feature_percentile
from shiftguard.parts import Percentile, fitted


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
