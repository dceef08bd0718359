"""The energy score."""

from torch import Tensor

from shiftguard.core import Signals
from shiftguard.detectors.base import Detector
from shiftguard.errors import UnsoundError
from shiftguard.models import TappedModel
from shiftguard.parts import Positive


class Energy(Detector):
    """The free energy of the logits.

    Liu et al., "Energy-based Out-of-distribution Detection", arXiv 2010.03759.

        s = −T·LSE(z / T)

    Args:
        temperature: T. Default 1.
    """

    name = "energy"
    needs_weights = False
    temperature: Positive = 1.0

    def check(self, model: TappedModel) -> None:
        super().check(model)
        if not model.probe and model.site and model.site.is_normalised:
            raise UnsoundError(
                "energy needs the logits' own level, and this model returns only probabilities, "
                "whose energy is always the same. Choose msp or auto."
            )

    def forward(self, signals: Signals) -> Tensor:
        return -self.temperature * (signals.z / self.temperature).logsumexp(1)
