"""NNGuide."""

from typing import Self

from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Reference, Signals
from shiftguard.core.stats.neighbours import top_products
from shiftguard.detectors._shared.bank import neighbour_count, unit_bank
from shiftguard.detectors._shared.level import logit_lift
from shiftguard.detectors.base import Detector
from shiftguard.errors import UnsoundError
from shiftguard.parts import Count, fitted


class NNGuide(Detector):
    """NNGuide: the energy, guided by confident in-distribution neighbours.

    Park, Jung and Teoh, "Nearest Neighbor Guidance for Out-of-Distribution Detection", arXiv
    2309.14888.

        s = −LSE(z) · the mean of the k largest LSE(z_i)·cos(h_i, h)

    Args:
        k: By default a twentieth of the rows of a class, up to 10.
        bank_size: The most rows that are kept, as a seeded sample. Default 20,000.

    Raises:
        UnsoundError: LSE(z) is not positive for more than 1% of the in-distribution rows.
    """

    name = "nnguide"
    needs_weights = False
    k: Count | None = None
    bank_size: Count = 20_000

    bank: Tensor = fitted()
    neighbours: int = fitted()
    lift: float = fitted(0.0)

    def fit(self, data: Reference) -> Self:
        self.lift = data.shared(logit_lift)
        confidence = data.sample(self.bank_size).map(self._confidence)
        if (confidence <= 0).float().mean() > 0.01:
            raise UnsoundError(
                "nnguide multiplies by the logits' log-sum-exp, which must be positive and is not "
                "for this model. Choose knn."
            )
        self.bank = data.shared(unit_bank, self.bank_size) * confidence[:, None]
        self.neighbours = neighbour_count(self.k, 10, data, self.bank)
        return self

    def forward(self, signals: Signals) -> Tensor:
        guides = top_products(F.normalize(signals.features, dim=1), self.bank, self.neighbours)
        return -self._confidence(signals) * guides.mean(1)

    def _confidence(self, signals: Signals) -> Tensor:
        return signals.z.logsumexp(1) + self.lift
