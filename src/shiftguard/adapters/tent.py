"""Tent: fully test-time adaptation by entropy minimisation (arXiv 2006.10726).

L = mean H(p),      over the scale and shift of the normalisation layers
"""

from torch import Tensor

from shiftguard.adapters.gradient import GradientAdapter, Lesson
from shiftguard.adapters.terms import entropy


class Tent(GradientAdapter):
    name = "tent"

    def loss(self, lesson: Lesson) -> Tensor:
        return entropy(lesson.traced().z).mean()
