"""Deep nearest neighbours."""

from typing import Self

from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Reference, Signals
from shiftguard.core.stats.neighbours import top_products
from shiftguard.detectors._shared.bank import neighbour_count, unit_bank
from shiftguard.detectors.base import Detector
from shiftguard.parts import Count, fitted


class KNN(Detector):
    """The distance to the k-th nearest in-distribution feature. It needs no head.

    Sun et al., "Out-of-Distribution Detection with Deep Nearest Neighbors", arXiv 2204.06507.

        s = the k-th smallest of ‖h / ‖h‖ − h_i / ‖h_i‖‖

    Args:
        k: By default a twentieth of the rows of a class, up to the usual 50.
        bank_size: The most rows that are kept, as a seeded sample. Default 20,000.
    """

    name = "knn"
    needs_head = False
    k: Count | None = None
    bank_size: Count = 20_000

    bank: Tensor = fitted()
    neighbours: int = fitted()

    def fit(self, data: Reference) -> Self:
        self.bank = data.shared(unit_bank, self.bank_size)
        self.neighbours = neighbour_count(self.k, 50, data, self.bank)
        return self

    def forward(self, signals: Signals) -> Tensor:
        cosines = top_products(F.normalize(signals.features, dim=1), self.bank, self.neighbours)
        return (2 - 2 * cosines.amin(1)).clamp_min(0).sqrt()
