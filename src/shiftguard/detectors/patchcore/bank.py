"""A bounded bank of normal patches, made in memory that does not grow with the rows."""

from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Reference
from shiftguard.core.stats.products import linear
from shiftguard.parts import Part

_CANDIDATES = 32_768  # patches, of which the bank is chosen
_ROWS = 2048  # that they are drawn from
_FEWEST_FOR_PLACES, _FOR_PLACES = 8, 64  # images
_FAR = 1e4
_SELECTION_WIDTH = 64
_NEIGHBOURS, _CROWD = 32, 16_384
_BLOCK_VALUES = {True: 2**20, False: 2**27}  # of the products: a CPU keeps them in its cache


class PatchBank(Part, tag="patch-bank"):
    mean: Tensor  # [width]
    axes: Tensor  # [fewer, width]: the principal ones, along which the bank is kept
    patches: Tensor  # [size, fewer]
    offsets: Tensor  # [size]: −(‖b‖² + its penalty) / 2
    usual: Tensor | None = None  # [down, across]: how much farther normal patches are at each place

    @classmethod
    def of(
        cls, data: Reference, key: str, size: int, width: int, coreset: bool, by_place: bool
    ) -> Self:
        data = data.sample(_ROWS)
        drawn, owners = _drawn(data, key, max(_CANDIDATES, size))
        mean = drawn.mean(0)
        drawn -= mean
        vectors = torch.linalg.eigh(linear(drawn.T, drawn.T).cpu().double())[1]
        axes = vectors.flip(1).T[:width].to(drawn).contiguous()
        drawn = linear(drawn, axes)
        chosen = _coreset(drawn, size).cpu() if coreset else torch.arange(min(size, len(drawn)))
        patches = drawn[chosen]
        penalties = 0 if coreset else _isolation(patches, drawn[:_CROWD]) / 2
        bank = cls(mean, axes, patches, -(patches.square().sum(1) + penalties) / 2)
        if by_place and len(data) >= _FEWEST_FOR_PLACES:
            bank.usual = bank._by_place(data.sample(_FOR_PLACES), key, owners[chosen])
        return bank

    def forward(self, patches: Tensor) -> Tensor:
        """[rows, down, across]: each patch's distance to the bank."""
        distances = self._distances(patches, self.offsets)
        if self.usual is None:
            return distances
        usual = F.interpolate(self.usual[None, None], distances.shape[1:], mode="bilinear")
        return distances - usual[0]

    def _distances(self, patches: Tensor, offsets: Tensor) -> Tensor:
        def nearest(block: Tensor) -> Tensor:
            # What lies off the axes counts in full, so a defect of a new kind is not lost.
            centred = block.to(self.mean.dtype) - self.mean
            best = linear(linear(centred, self.axes), self.patches, offsets).amax(1)
            return (centred.square().sum(1) - 2 * best).clamp_min(1e-6).sqrt()

        flat = patches.flatten(0, 2)
        if torch.compiler.is_compiling():
            return nearest(flat).view_as(patches[..., 0])
        blocks = flat.split(max(256, _BLOCK_VALUES[flat.is_cpu] // len(self.patches)))
        return torch.cat([*map(nearest, blocks)]).view(patches.shape[:3])

    def _by_place(self, data: Reference, key: str, owners: Tensor) -> Tensor:
        """Each image is judged without its own patches, as a new one would be."""
        images = (image for signals, _ in data.chunks() for image in signals.dense(key).split(1))
        maps = [
            self._distances(image, self.offsets - _FAR * (owners == row).to(self.offsets))
            for image, row in zip(images, data.rows, strict=True)
        ]
        distances = torch.cat(maps).nan_to_num()
        # In full, it would favour a blank background over the part, which is where defects are.
        usual, most = distances.mean(0), distances.std(0).median()
        return (usual - usual.mean()).clamp(-most, most)


def _drawn(data: Reference, key: str, count: int) -> tuple[Tensor, Tensor]:
    """A seeded sample of the patches, in a random order, and the row that each is of."""
    random, parts, owners, start = torch.Generator().manual_seed(0), [], [], 0
    for signals, _ in data.chunks():
        patches, share = signals.dense(key).flatten(0, 2), -(-count * len(signals) // len(data))
        chosen = torch.randperm(len(patches), generator=random)[:share]
        chosen = chosen[patches[chosen].sum(1).isfinite().cpu()]
        parts.append(patches[chosen])
        owners.append(data.rows[start + chosen * len(signals) // len(patches)])
        start += len(signals)
    order = torch.randperm(sum(map(len, parts)), generator=random)
    return torch.cat(parts)[order].to(data.first.features.dtype), torch.cat(owners)[order]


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
