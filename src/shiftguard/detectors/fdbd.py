"""fDBD."""

from typing import Self

from torch import Tensor

from shiftguard.core import Reference, Signals
from shiftguard.core.head import Separation
from shiftguard.detectors.base import Detector
from shiftguard.parts import fitted


class FDBD(Detector):
    """fDBD: the mean distance to the decision boundaries, relative to that from the mean feature.

    Liu and Qin, "Fast Decision Boundary based Out-of-Distribution Detector", arXiv 2312.11536.

        s = −mean_{c≠ŷ} (z_ŷ − z_c) / ‖w_ŷ − w_c‖  /  ‖h − μ‖

    It has no options.
    """

    name = "fdbd"

    mean: Tensor = fitted()
    separation: Separation = fitted()

    def fit(self, data: Reference) -> Self:
        self.mean, self.separation = data.mean(), data.separation()
        return self

    def forward(self, signals: Signals) -> Tensor:
        top, label = signals.z.max(1, keepdim=True)
        distances = (top - signals.z) * self.separation(label[:, 0]).clamp_min(1e-30).rsqrt()
        from_mean = (signals.features - self.mean).norm(dim=1).clamp_min(1e-30)
        score: Tensor = -distances.sum(1) / (signals.z.shape[1] - 1) / from_mean
        return score
