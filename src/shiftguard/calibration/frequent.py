"""Inputs that the held-out data has again and again. They are in-distribution by definition."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from shiftguard.parts import Part

_MARGIN = 1.5
_HEAT_MARGIN = 0.1  # of the heatmap's peak


class FrequentInputs(Part, tag="frequent-inputs"):
    centres: Tensor  # [inputs, width]
    radii: Tensor  # [inputs]
    # [inputs, patches]. Features hide a small defect, and a classifier's any beyond its crop.
    most_heat: Tensor | None = None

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

    def with_heat(self, heatmaps: Tensor, inputs: Tensor) -> Self:
        """Of the rows that it was fitted on."""
        heat, inputs = heatmaps.flatten(1), inputs.to(heatmaps.device)
        most = torch.stack([heat[inputs == at].amax(0) for at in range(len(self.radii))])
        return replace(self, most_heat=most + _HEAT_MARGIN * most.abs().amax(1, keepdim=True))

    def __getitem__(self, inputs: Tensor) -> Self:
        heat = None if self.most_heat is None else self.most_heat[inputs]
        return type(self)(self.centres[inputs], self.radii[inputs], heat)

    def forward(self, features: Tensor, heatmaps: Tensor | None = None) -> Tensor:
        """Whether each row is one of them."""
        lengths = self.centres.square().sum(1)
        nearest = lengths.addmm(features, self.centres.T, alpha=-2).argmin(1)
        same = (features - self.centres[nearest]).square().sum(1) <= self.radii[nearest].square()
        if heatmaps is None or self.most_heat is None:
            return same
        if heatmaps.shape[1] * heatmaps.shape[2] != self.most_heat.shape[1]:  # of another size
            return same & ~same
        return same & ((heatmaps.flatten(1) - self.most_heat[nearest]).amax(1) <= 0)
