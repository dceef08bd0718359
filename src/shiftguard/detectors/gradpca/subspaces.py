"""The principal subspace of class-mean gradients, in the two forms that GradPCA needs."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Reference
from shiftguard.core.stats.precision import on_host, precise
from shiftguard.parts import Part

_CELL_VALUES = 2**25


def principal_axes(gram: Tensor, explained: float) -> tuple[Tensor, float]:
    """A = V Λ^(−1/2) up to the trace cut, and the least variance that is kept."""
    values, vectors = torch.linalg.eigh(gram)
    values, vectors = values.flip(0).clamp_min(0), vectors.flip(1)
    before = values.cumsum(0) - values
    kept = values > 1e-12 * values[0]
    if explained < 1:
        kept &= before < explained * values.sum()
    least = float(values[kept][-1]) / len(gram) if kept.any() else 0.0
    return vectors[:, kept] / values[kept].sqrt(), least


def residual_share(inside: Tensor, total: Tensor) -> Tensor:
    """1 − ρ"""
    return torch.where(total > 0, 1 - inside / total, 0).clamp(0, 1)


class ExplicitSubspace(Part, tag="explicit-subspace"):
    centre: Tensor  # [parameters]
    basis: Tensor  # [parameters, rank], orthonormal
    least_variance: float

    @classmethod
    def of(cls, class_means: Tensor, explained: float, like: Tensor) -> Self:
        centre = class_means.mean(0)
        centred = class_means - centre
        axes, least = principal_axes(centred @ centred.T, explained)
        return cls(centre.to(like), (centred.T @ axes).to(like), least)

    def forward(self, gradients: Tensor) -> Tensor:
        centred = gradients - self.centre
        inside, total = (precise(x.square().sum(1)) for x in (centred @ self.basis, centred))
        return residual_share(inside, total).to(gradients.dtype)


def class_means(chunks: Iterable[tuple[Tensor, Tensor]], data: Reference) -> Tensor:
    """Float64 means of the classes that have rows."""
    present, counts = data.labels.unique(return_counts=True)
    sums = None
    for values, labels in chunks:
        if sums is None:
            sums = torch.zeros(len(present), *values.shape[1:], dtype=torch.float64)
        sums.index_add_(0, torch.searchsorted(present, labels.cpu()), on_host(values))
    assert sums is not None
    return sums.div_(counts.view(-1, *[1] * (sums.ndim - 1)))


class ConfusionSubspace(Part, tag="confusion-subspace"):
    """For the top logit and the head's weights, g = e_ŷ ⊗ [h; 1] has one block that is not zero.

    So a class mean is one vector for each cell of the confusion matrix that has rows, and only
    inner products with those are needed: no gradient is ever formed.
    """

    wide_on_cpu = ("axes", "centre_products")

    cells: Tensor  # [predicted class, slot, width (+ 1)]: each cell's share of its class mean
    owners: Tensor  # [predicted class, slot]: the true class of each cell
    axes: Tensor  # [classes, rank]
    centre_products: Tensor  # [classes]: ⟨m_c, m̄⟩
    has_bias: bool
    least_variance: float

    @classmethod
    def of(cls, data: Reference, explained: float) -> Self:
        has_bias = data.linear_head().has_bias
        cells, owners, classes = _confusion_cells(data, has_bias)
        gram = cells.new_zeros(classes * classes)
        pairs = owners[:, :, None] * classes + owners[:, None]
        gram = gram.index_add_(0, pairs.flatten(), (cells @ cells.mT).flatten()).view(classes, -1)
        products = gram.mean(1)
        centred = gram - products - products[:, None] + products.mean()
        axes, least = principal_axes(centred, explained)
        cells = cells.to(data.first.features.dtype)
        return cls(cells, owners, axes, products, has_bias, least).to(data.device)

    def forward(self, features: Tensor, predicted: Tensor) -> Tensor:
        block = F.pad(features, (0, 1), value=1) if self.has_bias else features
        per_cell = (self.cells[predicted] @ block[:, :, None])[:, :, 0].to(self.axes)
        zeros = per_cell.new_zeros(features.shape[0], len(self.axes))
        products = zeros.scatter_add(1, self.owners[predicted], per_cell)  # ⟨m_c, g⟩
        inside = ((products - self.centre_products) @ self.axes).square().sum(1)
        total = (
            block.square().sum(1).to(inside) - 2 * products.mean(1) + self.centre_products.mean()
        )
        return residual_share(inside, total).to(features.dtype)


def _confusion_cells(data: Reference, has_bias: bool) -> tuple[Tensor, Tensor, int]:
    width = data.first.features.shape[1] + has_bias
    _, truth, class_sizes = data.labels.unique(return_inverse=True, return_counts=True)
    classes, predicted = len(class_sizes), data.map(lambda signals: signals.z.argmax(1)).cpu()
    codes, cell_of_row, sizes = (predicted * classes + truth).unique(
        return_inverse=True, return_counts=True
    )
    column, owner = codes // classes, codes % classes
    # Within each predicted class the fullest cells come first, and memory bounds how many stay.
    order = (column * (len(data) + 1) - sizes).argsort(stable=True)
    slot = order.argsort() - torch.searchsorted(column, column)
    slots = min(int(slot.max()) + 1, max(4, _CELL_VALUES // (data.classes * width)))
    kept, place = slot < slots, column * slots + slot

    sums = torch.zeros(data.classes * slots, width, dtype=torch.float64)
    start = 0
    for signals, _ in data.chunks():
        cell = cell_of_row[start : (start := start + len(signals))]
        block = on_host(F.pad(signals.features[kept[cell]], (0, int(has_bias)), value=1))
        cell = cell[kept[cell]]
        sums.index_add_(0, place[cell], block.div_(class_sizes[owner[cell], None]))
    owners = column.new_zeros(len(sums)).index_put_((place[kept],), owner[kept])
    return sums.view(-1, slots, width), owners.view(-1, slots), classes
