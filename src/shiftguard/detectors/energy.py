"""The energy score."""

from torch import Tensor

from shiftguard.core import Signals
from shiftguard.detectors.base import Detector
from shiftguard.parts import Positive


class Energy(Detector):
    """s = −T·LSE(z / T) (Liu et al., arXiv 2010.03759)."""

    name = "energy"
    temperature: Positive = 1.0

    def forward(self, signals: Signals) -> Tensor:
        return -self.temperature * (signals.z / self.temperature).logsumexp(1)
