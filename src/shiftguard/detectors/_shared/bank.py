"""A bounded bank of unit-length in-distribution features."""

import math

from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Reference


def unit_bank(data: Reference, size: int) -> Tensor:
    return data.sample(size).map(lambda signals: F.normalize(signals.features, dim=1))


def neighbour_count(k: int | None, most: int, data: Reference, bank: Tensor) -> int:
    """The papers' k suits thousands of rows a class. With fewer, it would reach other classes."""
    per_class = len(bank) / len(data.labels.unique())
    return min(len(bank), k or min(most, math.ceil(per_class / 20)))
