"""ASH."""

from typing import Literal, Self

from torch import Tensor

from shiftguard.core import Reference
from shiftguard.detectors._shared.reshaped_energy import ReshapedEnergy
from shiftguard.detectors._shared.shaping import ash
from shiftguard.detectors.base import require_non_negative
from shiftguard.parts import Percentile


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
