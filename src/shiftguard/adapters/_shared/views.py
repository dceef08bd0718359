"""Altered views of a batch of images. Their randomness comes from the generator handed in."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import widen
from shiftguard.errors import UnsoundError
from shiftguard.models import TappedModel


def require_images(model: TappedModel, method: str) -> None:
    if model.example is not None and not model.example.are_images:
        raise UnsoundError(
            f"{method} alters images, and this model takes something else. Use nctta, sar or neo."
        )


def torch_generator(random: Generator, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(random.integers(2**62)))


@dataclass(frozen=True)
class Views:
    """Augments normalised images, by way of pixels from 0 to 1."""

    limits: tuple[Tensor, Tensor] | None  # what black and white become, where that is known

    @classmethod
    def of(cls, model: TappedModel) -> Self:
        return cls(model.modality.pixel_range())

    def on_pixels(self, images: Tensor, alter: Callable[[Tensor], Tensor]) -> Tensor:
        values = widen(images).contiguous()
        if self.limits is None:
            black, white = values.amin((1, 2, 3), True), values.amax((1, 2, 3), True)
        else:
            black = values.amin((2, 3), True).minimum(self.limits[0].to(values))
            white = values.amax((2, 3), True).maximum(self.limits[1].to(values))
        span = (white - black).clamp_min(1e-12)
        return alter((values - black) / span) * span + black

    def jittered(self, images: Tensor, random: Generator, soft: bool = False) -> Tensor:
        """CoTTA's augmentation, with one draw for the batch. ROID's soft form has no blur or
        noise, and mirrors the image at its edges."""
        return self.on_pixels(images, lambda pixels: _jitter(pixels, random, soft))

    def augmix(self, image: Tensor, count: int, random: Generator) -> Tensor:
        """`count` AugMix views (arXiv 1912.02781) of one image [1, channels, height, width]."""
        return self.on_pixels(image, lambda pixels: _augmix(pixels, count, random))


def _transforms() -> Any:
    """Imported late, since torchvision costs every process seconds and 150 MB."""
    from torchvision.transforms.v2 import functional

    return functional


def shuffle_tiles(images: Tensor, grid: int, random: Generator) -> Tensor:
    size, transforms = images.shape[2:], _transforms()
    height, width = (max(1, side // grid) for side in size)
    tiles = transforms.resize(widen(images), [height * grid, width * grid])
    tiles = tiles.unflatten(3, (grid, width)).unflatten(2, (grid, height))
    tiles = tiles.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)  # [rows, tiles, channels, height, width]
    order = torch.from_numpy(random.random(tiles.shape[:2]).argsort(1)).to(images.device)
    tiles = tiles[torch.arange(len(tiles), device=images.device)[:, None], order]
    whole = tiles.unflatten(1, (grid, grid)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
    resized: Tensor = transforms.resize(whole, list(size))
    return resized


def _warp(pixels: Tensor, maps: Tensor, padding: str) -> Tensor:
    """`maps` [rows or 1, 2, 3] take each output position to its source, in half-image units."""
    grid = F.affine_grid(maps.to(pixels), [len(maps), *pixels.shape[1:]], align_corners=False)
    grid = grid.expand(len(pixels), -1, -1, -1)
    return F.grid_sample(pixels, grid, padding_mode=padding, align_corners=False)


def _jitter(pixels: Tensor, random: Generator, soft: bool) -> Tensor:
    transforms = _transforms()
    if pixels.shape[1] in (1, 3):
        changes = [
            (transforms.adjust_brightness, 0.6, 1.4),
            (transforms.adjust_contrast, 0.7, 1.3),
            (transforms.adjust_saturation, 0.5, 1.5),
            (transforms.adjust_hue, -0.06, 0.06),
            (transforms.adjust_gamma, 0.7, 1.3),
        ]
        for at in random.permutation(len(changes)):
            change, low, high = changes[at]
            pixels = change(pixels.clamp(0, 1), random.uniform(low, high))
    angle, scale = math.radians(random.uniform(-15, 15)), random.uniform(0.9, 1.1)
    cos, sin, flip = math.cos(angle) / scale, math.sin(angle) / scale, random.choice([-1, 1])
    right, down = random.uniform(-1 / 8, 1 / 8, 2)
    maps = torch.tensor([[[flip * cos, -sin, right], [flip * sin, cos, down]]])
    pixels = _warp(pixels, maps, "reflection" if soft else "border")
    if soft:
        return pixels
    if min(pixels.shape[2:]) > 2:
        pixels = transforms.gaussian_blur(pixels, [5, 5], [random.uniform(0.001, 0.5)])
    noise = torch.empty_like(pixels).normal_(generator=torch_generator(random, pixels.device))
    return pixels.add(noise, alpha=0.005).clamp(0, 1)


def _posterise(pixels: Tensor, level: Tensor) -> Tensor:
    shades = 2 ** (4 - (4 * level).floor())
    return (pixels * shades).floor().minimum(shades - 1) / shades


# Each takes images and a level from 0 to 1 for each.
_TONES: list[Callable[[Tensor, Tensor], Tensor]] = [
    lambda pixels, _: _transforms().autocontrast(pixels.flatten(0, 1)[:, None]).reshape_as(pixels),
    lambda pixels, _: _transforms().equalize(pixels),
    _posterise,
    lambda pixels, level: torch.where(pixels > 1 - level, 1 - pixels, pixels),
]
# Rotation, two shears and two shifts: what each adds to the identity map at full level.
_MOVES = torch.tensor(
    [
        [[0, -math.pi / 6, 0], [math.pi / 6, 0, 0]],
        [[0, 0.3, 0], [0, 0, 0]],
        [[0, 0, 0], [0.3, 0, 0]],
        [[0, 0, 2 / 3], [0, 0, 0]],
        [[0, 0, 0], [0, 0, 2 / 3]],
    ]
)
_CHAINS, _DEPTH, _TOP_LEVEL = 3, 3, 0.3


def _augmix(image: Tensor, count: int, random: Generator) -> Tensor:
    """All chains advance together, so each operation is one call at each depth."""
    chains = image.repeat(count * _CHAINS, 1, 1, 1)
    depths = random.integers(1, _DEPTH + 1, len(chains))
    for depth in range(_DEPTH):
        choice = random.integers(len(_TONES) + len(_MOVES), size=len(chains))
        choice[depths <= depth] = -1
        level = torch.from_numpy(random.uniform(0.01, _TOP_LEVEL, (len(chains), 1, 1)))
        for at, tone in enumerate(_TONES):
            if len(rows := np.flatnonzero(choice == at)):
                chains[rows] = tone(chains[rows], level[rows, None].to(image))
        if len(rows := np.flatnonzero(choice >= len(_TONES))):
            signed = level[rows] * torch.from_numpy(random.choice([-1, 1], (len(rows), 1, 1)))
            maps = torch.eye(2, 3) + signed * _MOVES[choice[rows] - len(_TONES)]
            chains[rows] = _warp(chains[rows], maps, "zeros")
    shares = image.new_tensor(random.dirichlet([1.0] * _CHAINS, count))
    mixed = torch.einsum("nk,nk...->n...", shares, chains.unflatten(0, (count, _CHAINS)))
    return torch.lerp(image, mixed, image.new_tensor(random.random((count, 1, 1, 1))))
