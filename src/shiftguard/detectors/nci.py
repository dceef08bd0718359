"""NCI."""

from typing import Self

from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Reference, Signals
from shiftguard.detectors.base import Detector
from shiftguard.parts import NonNegative, fitted


class NCI(Detector):
    """NCI: the closeness of the centred feature to the predicted class's weight vector.

    Liu and Qin, "Detecting Out-of-Distribution Through the Lens of Neural Collapse", arXiv
    2311.01479.

        s = −⟨w_ŷ, h − μ⟩ / ‖h − μ‖ − α‖h‖₁

    Args:
        alpha: α. Default 0.
    """

    name = "nci"
    alpha: NonNegative = 0.0

    weight: Tensor = fitted()
    mean: Tensor = fitted()

    def fit(self, data: Reference) -> Self:
        self.weight, self.mean = data.linear_head().weight, data.mean()
        return self

    def forward(self, signals: Signals) -> Tensor:
        direction = F.normalize(signals.features - self.mean, dim=1)
        score = -(self.weight[signals.z.argmax(1)] * direction).sum(1)
        return score - self.alpha * signals.features.abs().sum(1) if self.alpha else score
