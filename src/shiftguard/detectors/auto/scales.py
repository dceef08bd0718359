"""One scale for the scores of several detectors, and how far normal rows go on it."""

import math
from typing import Self

import torch
from torch import Tensor

from shiftguard.core import Signals
from shiftguard.parts import Part

_TAIL = 3.0  # interquartile ranges, beyond which a score grows only logarithmically


class Scales(Part, tag="scales"):
    medians: Tensor  # [members]
    spreads: Tensor

    @classmethod
    def of(cls, scores: Tensor) -> Self:
        low, medians, high = scores.quantile(scores.new_tensor([0.25, 0.5, 0.75]), 0)
        return cls(
            medians.clone(memory_format=torch.contiguous_format),
            torch.where(high > low, high - low, 1),
        )

    def forward(self, scores: Tensor) -> Tensor:
        return _TAIL * ((scores - self.medians) / (_TAIL * self.spreads)).asinh()


class Envelope(Part, tag="envelope"):
    """How far in-distribution rows go: up each member's scale, and both ways in their length."""

    edges: Tensor  # [members + 2]
    margins: Tensor
    lowest: float  # of the weighted sums
    highest: float

    @classmethod
    def of(cls, values: Tensor, sums: Tensor) -> Self:
        """The fewer the rows, the less their range says, and the wider the margin."""
        low, high = values.aminmax(dim=0)
        margins = ((high - low) * (0.5 + 10 / len(values))).clamp_min(0.05)
        return cls(high, margins, *map(float, sums.aminmax()))

    def forward(self, values: Tensor) -> Tensor:
        """The lowest usual sum at an edge, and the highest a margin beyond it."""
        outside = ((values - self.edges) / self.margins).amax(1)
        return self.lowest + outside.asinh() / math.asinh(1) * (self.highest - self.lowest)


def log_lengths(signals: Signals) -> Tensor:
    """[rows, 2]: the log of the features' length, and its negative."""
    log_length = signals.features.square().sum(1, keepdim=True).clamp_min(1e-30).log() / 2
    return torch.cat([log_length, -log_length], 1)
