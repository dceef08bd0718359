"""MaxLogit."""

from torch import Tensor

from shiftguard.core import Signals
from shiftguard.detectors.base import Detector


class MaxLogit(Detector):
    """s = −max z (Hendrycks et al., arXiv 1911.11132)."""

    name = "max-logit"

    def forward(self, signals: Signals) -> Tensor:
        return -signals.z.amax(1)
