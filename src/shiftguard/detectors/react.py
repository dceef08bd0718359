"""ReAct."""

from typing import Self

from torch import Tensor

from shiftguard.core import Reference
from shiftguard.detectors._shared.reshaped_energy import ReshapedEnergy
from shiftguard.detectors._shared.shaping import feature_percentile
from shiftguard.parts import Percentile, fitted


class ReAct(ReshapedEnergy):
    """ReAct: the energy after clipping the features.

    Sun, Guo and Li, "ReAct: Out-of-distribution Detection With Rectified Activations", arXiv
    2111.12797.

        s = −LSE(W·min(h, c) + b)

    Args:
        percentile: c is this percentile of all entries of the in-distribution features, or of a
            sample of 8 million. Default 90.
    """

    name = "react"
    percentile: Percentile = 90.0

    ceiling: Tensor = fitted()

    def fit(self, data: Reference) -> Self:
        self.head = data.linear_head()
        self.ceiling = data.shared(feature_percentile, self.percentile)
        return self

    def reshape(self, features: Tensor) -> Tensor:
        return features.minimum(self.ceiling)
