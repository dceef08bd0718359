"""A bounded bank of normal patches, made in memory that does not grow with the rows."""

from typing import Self

import torch
from torch import Tensor

from shiftguard.core import Reference
from shiftguard.core.stats.products import linear
from shiftguard.parts import Part

_CANDIDATES = 32_768  # patches, of which the bank is chosen
_ROWS = 2048  # that they are drawn from
_SELECTION_WIDTH = 64
_NEIGHBOURS, _CROWD = 32, 16_384
_BLOCK_VALUES = {True: 2**20, False: 2**27}  # of the products: a CPU keeps them in its cache


class PatchBank(Part, tag="patch-bank"):
    mean: Tensor  # [width]
    axes: Tensor  # [fewer, width]: the principal ones, along which the bank is kept
    patches: Tensor  # [size, fewer]
    offsets: Tensor  # [size]: −(‖b‖² + its penalty) / 2

    @classmethod
    def of(cls, data: Reference, key: str, size: int, width: int, coreset: bool) -> Self:
        drawn = _drawn(data, key, max(_CANDIDATES, size))
        mean = drawn.mean(0)
        drawn -= mean
        vectors = torch.linalg.eigh(linear(drawn.T, drawn.T).cpu().double())[1]
        axes = vectors.flip(1).T[:width].to(drawn).contiguous()
        drawn = linear(drawn, axes)
        patches = drawn[_coreset(drawn, size)] if coreset else drawn[:size].clone()
        penalties = 0 if coreset else _isolation(patches, drawn[:_CROWD])
        return cls(mean, axes, patches, -(patches.square().sum(1) + penalties) / 2)

    def forward(self, patches: Tensor) -> Tensor:
        """[rows, down, across]: each patch's distance to the bank."""
        flat = patches.flatten(0, 2)
        if torch.compiler.is_compiling():
            return self._distances(flat).view_as(patches[..., 0])
        blocks = flat.split(max(256, _BLOCK_VALUES[flat.is_cpu] // len(self.patches)))
        return torch.cat([*map(self._distances, blocks)]).view(patches.shape[:3])

    def _distances(self, patches: Tensor) -> Tensor:
        """What lies off the axes counts in full, so a defect of a new kind is not lost."""
        centred = patches.to(self.mean.dtype) - self.mean
        best = linear(linear(centred, self.axes), self.patches, self.offsets).amax(1)
        return (centred.square().sum(1) - 2 * best).clamp_min(1e-6).sqrt()


def _drawn(data: Reference, key: str, count: int) -> Tensor:
    """A seeded sample of the patches, in a random order."""
    sample, random, parts = data.sample(_ROWS), torch.Generator().manual_seed(0), []
    for signals, _ in sample.chunks():
        patches = signals.dense(key).flatten(0, 2)
        share = -(-count * len(signals) // len(sample))
        parts.append(patches[torch.randperm(len(patches), generator=random)[:share]])
    drawn = torch.cat(parts)
    return drawn[torch.randperm(len(drawn), generator=random)].to(data.first.features.dtype)


def _coreset(patches: Tensor, size: int) -> Tensor:
    """The indices of a greedy k-centre: each is the farthest from those before it."""
    points = patches[:, :_SELECTION_WIDTH].T.contiguous()
    squares = points.square().sum(0)
    nearest, chosen = torch.full_like(squares, torch.inf), [squares.argmin()]
    for _ in range(min(size, len(patches)) - 1):
        distances = squares.addmv(points.T, points[:, chosen[-1]], alpha=-2) + squares[chosen[-1]]
        nearest = nearest.minimum(distances)
        chosen.append(nearest.argmax())
    indices: Tensor = torch.stack(chosen).unique()
    return indices


def _isolation(patches: Tensor, crowd: Tensor) -> Tensor:
    """Each patch's mean squared distance to its neighbours in the crowd."""
    offsets, count = -crowd.square().sum(1) / 2, min(_NEIGHBOURS, len(crowd))
    best = (linear(x, crowd, offsets).topk(count).values.mean(1) for x in patches.split(256))
    return patches.square().sum(1) - 2 * torch.cat([*best])
