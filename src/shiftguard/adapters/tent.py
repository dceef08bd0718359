"""Tent: fully test-time adaptation by entropy minimisation (arXiv 2006.10726).

L = mean H(p),      over the scale and shift of the normalisation layers
"""

from torch import Tensor

from shiftguard.adapters._shared.terms import entropy
from shiftguard.adapters.gradient import GradientAdapter, Selection


class Tent(GradientAdapter):
    name = "tent"

    def loss(self, selection: Selection) -> Tensor:
        return entropy(selection.traced().z).mean()
