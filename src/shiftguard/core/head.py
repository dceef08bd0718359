"""The linear layer that turns features into logits."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core.stats.precision import on_host
from shiftguard.parts import Part

Task = Literal["classification", "multi-label", "regression", "embedding"]


class Head(Part, tag="head"):
    weight: Tensor  # [classes, width]
    bias: Tensor  # [classes]; zeros where the layer has none
    has_bias: bool = True
    task: Task = "classification"

    @property
    def classes(self) -> int:
        return len(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class Separation(Part, tag="separation"):
    """The squared distances ‖w_j − w_c‖² between the rows of a head."""

    centred: Tensor | None  # [classes, width], where there are too many classes for a table
    table: Tensor | None  # [classes, classes]

    @classmethod
    def of(cls, head: Head) -> "Separation":
        centred = head.weight - head.weight.mean(0)
        if head.classes > 4096:
            return cls(centred, None)
        every = torch.arange(head.classes)
        return cls(None, _squared_distances(on_host(centred), every).to(centred))

    def forward(self, classes: Tensor) -> Tensor:
        """[rows, classes]: from each of `classes` to every class."""
        if self.table is not None:
            return self.table[classes]
        assert self.centred is not None
        return _squared_distances(self.centred, classes)


def _squared_distances(rows: Tensor, chosen: Tensor) -> Tensor:
    lengths = rows.square().sum(1)
    return (lengths[chosen, None] + lengths - 2 * rows[chosen] @ rows.T).clamp_min(0)
