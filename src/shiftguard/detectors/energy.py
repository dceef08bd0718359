"""The energy score."""

from torch import Tensor

from shiftguard.core import Signals
from shiftguard.detectors.base import Detector
from shiftguard.parts import Positive


class Energy(Detector):
    """The free energy of the logits.

    Liu et al., "Energy-based Out-of-distribution Detection", arXiv 2010.03759.

        s = −T·LSE(z / T)

    Args:
        temperature: T. Default 1.
    """

    name = "energy"
    temperature: Positive = 1.0

    def forward(self, signals: Signals) -> Tensor:
        return -self.temperature * (signals.z / self.temperature).logsumexp(1)
