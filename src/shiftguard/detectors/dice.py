"""DICE."""

from typing import Self

import numpy as np

from shiftguard.core import Head, Reference
from shiftguard.detectors._shared.reshaped_energy import ReshapedEnergy
from shiftguard.detectors.base import require_non_negative
from shiftguard.parts import Percentile


class DICE(ReshapedEnergy):
    """DICE: the energy under a head that keeps only the weights which add most to the logits.

    Sun and Li, "DICE: Leveraging Sparsification for Out-of-Distribution Detection", arXiv
    2111.09805.

        s = −LSE(W'h + b),  where W' keeps the W_cd whose W_cd·μ_d is above the percentile

    Args:
        percentile: Of all the products W_cd·μ_d. Default 90.

    Raises:
        UnsoundError: The model's features are signed, as a transformer's are.
    """

    name = "dice"
    percentile: Percentile = 90.0

    def fit(self, data: Reference) -> Self:
        require_non_negative(data, self.name)
        head = data.linear_head()
        contribution = head.weight * data.mean()
        cut = float(np.percentile(contribution.cpu().numpy(), self.percentile))
        self.head = Head(head.weight * (contribution > cut), head.bias)
        return self
