"""SCALE."""

from typing import Self

from torch import Tensor

from shiftguard.core import Reference
from shiftguard.detectors._shared.reshaped_energy import ReshapedEnergy
from shiftguard.detectors._shared.shaping import kept_count, sharpening
from shiftguard.detectors.base import require_non_negative
from shiftguard.parts import Percentile


class Scale(ReshapedEnergy):
    """SCALE: the energy under ASH-S's factor, with nothing pruned.

    Xu et al., "Scaling for Training Time and Post-hoc Out-of-distribution Detection Enhancement",
    arXiv 2310.00227.

        r = Σh / (the sum of h above its percentile)        s = −LSE(W·exp(r)·h + b)

    Args:
        percentile: Of each row's features. Default 85.

    Raises:
        UnsoundError: The model's features are signed, as a transformer's are.
    """

    name = "scale"
    percentile: Percentile = 85.0

    def fit(self, data: Reference) -> Self:
        require_non_negative(data, self.name)
        self.head = data.linear_head()
        return self

    def reshape(self, features: Tensor) -> Tensor:
        top = features.topk(kept_count(features.shape[1], self.percentile), sorted=False).values
        return features * sharpening(features, top.sum(1, keepdim=True)).exp()
