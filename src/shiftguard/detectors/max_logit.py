"""MaxLogit."""

from torch import Tensor

from shiftguard.core import Signals
from shiftguard.detectors.base import Detector


class MaxLogit(Detector):
    """The largest logit.

    Hendrycks et al., "Scaling Out-of-Distribution Detection for Real-World Settings", arXiv
    1911.11132.

        s = −max z

    It has no options.
    """

    name = "max-logit"
    needs_weights = False

    def forward(self, signals: Signals) -> Tensor:
        return -signals.z.amax(1)
