"""Inputs that the held-out data has again and again. They are in-distribution by definition."""

from typing import Self

import torch
from torch import Tensor

from shiftguard.parts import Part

_MARGIN = 1.5


class FrequentInputs(Part, tag="frequent-inputs"):
    centres: Tensor  # [inputs, width]
    radii: Tensor  # [inputs]

    @classmethod
    def fit(cls, features: Tensor, inputs: Tensor, precision: torch.dtype) -> Self:
        """`inputs` says which input each row is. The same input in another batch gives features
        that differ by the rounding of the model's `precision`."""
        inputs, counts = inputs.to(features.device), inputs.bincount().to(features)
        sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, inputs, features)
        centres = sums / counts[:, None]
        distances = _MARGIN * (features - centres[inputs]).norm(dim=1)
        rounding = max(1e-4, 2 * torch.finfo(precision).eps) * centres.norm(dim=1)
        return cls(centres, rounding.scatter_reduce(0, inputs, distances, "amax"))

    def forward(self, features: Tensor) -> Tensor:
        """Whether each row is one of them."""
        lengths = self.centres.square().sum(1)
        nearest = lengths.addmm(features, self.centres.T, alpha=-2).argmin(1)
        return (features - self.centres[nearest]).square().sum(1) <= self.radii[nearest].square()
