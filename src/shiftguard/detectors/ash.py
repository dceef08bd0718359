"""ASH."""

from typing import Literal, Self

from torch import Tensor

from shiftguard.core import Reference
from shiftguard.detectors._shared.reshaped_energy import ReshapedEnergy
from shiftguard.detectors._shared.shaping import ash
from shiftguard.detectors.base import require_non_negative
from shiftguard.parts import Percentile


class ASH(ReshapedEnergy):
    """ASH: the energy after pruning each row's small features.

    Djurisic et al., "Extremely Simple Activation Shaping for Out-of-Distribution Detection", arXiv
    2209.09858.

        s = −LSE(W h' + b),  where h' keeps the entries of h above their percentile

    Args:
        variant: "p" leaves the kept entries as they are, "b" makes them equal with the sum of h,
            and "s" multiplies them by exp(Σh / Σ kept). Default "s".
        percentile: Of each row's features. Default 65.

    Raises:
        UnsoundError: The model's features are signed, as a transformer's are.
    """

    name = "ash"
    variant: Literal["p", "b", "s"] = "s"
    percentile: Percentile = 65.0

    def fit(self, data: Reference) -> Self:
        require_non_negative(data, self.name)
        self.head = data.linear_head()
        return self

    def reshape(self, features: Tensor) -> Tensor:
        return ash(features, self.percentile, self.variant)
