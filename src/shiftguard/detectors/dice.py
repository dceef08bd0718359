"""DICE."""

from typing import Self

import numpy as np

from shiftguard.core import Head, Reference
from shiftguard.detectors._shared.reshaped_energy import ReshapedEnergy
from shiftguard.detectors.base import require_non_negative
from shiftguard.parts import Percentile


class DICE(ReshapedEnergy):
    """Keeps the weights that add most to normal logits (Sun and Li, arXiv 2111.09805)."""

    name = "dice"
    percentile: Percentile = 90.0

    def fit(self, data: Reference) -> Self:
        require_non_negative(data, self.name)
        head = data.linear_head()
        contribution = head.weight * data.mean()
        cut = float(np.percentile(contribution.cpu().numpy(), self.percentile))
        self.head = Head(head.weight * (contribution > cut), head.bias)
        return self
