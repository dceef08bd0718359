"""The whole of an image, through a preprocessing that would crop it."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.errors import UnsoundError, require
from shiftguard.modalities.base import as_tensor

_TILES, _UNNAMED = "shiftguard tiles", "shiftguard input"  # their keys in a decoded row
_UNKNOWN_CROP = (
    "patchcore must see the whole image, and cannot tell what this preprocessing keeps of it. "
    "Pass preprocess=, a transform that resizes and normalises to one tensor."
)
_KEPT = (
    "This preprocessing does more than resize and crop the centre, such as cut out a region, pad "
    "or turn. It is kept as it is, so a heatmap covers what it gives, and not the whole image."
)
MOST_TILES = 16
_OFF_CENTRE = 4  # pixels, by rounding
_ALIKE = 0.7  # a correlation, which a change of the tones keeps
_MOST_SQUEEZE = 3  # of the longest images, where most are short

Transform = Callable[[Image.Image], Tensor]


class Frame(NamedTuple):
    """A picture of `width` by `height` loses all but its window, which keeps its size."""

    width: int
    height: int
    left: int
    top: int
    window_width: int
    window_height: int

    @classmethod
    def of(cls, transform: Transform, window: tuple[int, int]) -> "Frame | None":
        """None if the preprocessing does more to the layout than resize it and crop its centre."""
        try:
            frame = cls._measured(transform, window)
            return frame if frame._shows_all(transform) else None
        except Exception:  # of the user's code on so small a picture, or of a box that is not seen
            return None

    @classmethod
    def _measured(cls, transform: Transform, window: tuple[int, int]) -> "Frame":
        """On a white box, since a function does not tell what it crops."""
        width, height = (8 * math.ceil(side / 7) for side in window)
        probe = Image.new("RGB", (width, height))
        probe.paste("white", (width // 4, height // 4, 3 * width // 4, 3 * height // 4))
        seen = transform(probe).float().mean(0)
        share = (seen - seen[0, 0]) / (seen[window[1] // 2, window[0] // 2] - seen[0, 0])
        sides, starts = [], []
        for line in share[window[1] // 2], share[:, window[0] // 2]:
            sides.append(round(2 * float(line.sum())))
            centre = float(line @ (torch.arange(len(line)) + 0.5) / line.sum())
            starts.append(round(sides[-1] / 2 - centre))
        return cls(sides[0], sides[1], starts[0], starts[1], *window)

    def _shows_all(self, transform: Transform) -> bool:
        margins = self.width - self.window_width, self.height - self.window_height
        if max(abs(margins[0] - 2 * self.left), abs(margins[1] - 2 * self.top)) > _OFF_CENTRE:
            return False
        if not -_OFF_CENTRE <= min(margins) <= max(margins) <= 2 * max(self[4:]):
            return False
        pattern = np.random.default_rng(0).integers(256, size=(6, 6), dtype=np.uint8)
        tile = Image.fromarray(pattern).resize(self[4:], Image.Resampling.BICUBIC)
        seen = transform(self.around(tile.convert("RGB"))).float().mean(0)
        return bool(abs(np.corrcoef(seen.flatten(), np.asarray(tile).ravel())[0, 1]) > _ALIKE)

    def around(self, tile: Image.Image) -> Image.Image:
        # Like colours outside the window, in case the preprocessing blurs across its edge.
        framed = tile.resize((self.width, self.height), Image.Resampling.NEAREST)
        framed.paste(tile, (self.left, self.top))
        return framed

    def tiles(self, image: Image.Image, down: int, across: int) -> list[Image.Image]:
        """The image cut into equal parts, row by row, each in this frame."""
        width, height = self.window_width, self.window_height
        image = image.resize((across * width, down * height), Image.Resampling.BICUBIC)
        corners = ((x * width, y * height) for y in range(down) for x in range(across))
        return [self.around(image.crop((x, y, x + width, y + height))) for x, y in corners]

    def is_needless(self, transform: Transform) -> bool:
        """Whether the preprocessing shows all of a wide and of a tall image by itself."""
        pattern = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
        for size in (512, 256), (256, 512):
            image = Image.fromarray(pattern).resize(size, Image.Resampling.BICUBIC)
            own, whole = transform(image).float(), transform(self.tiles(image, 1, 1)[0]).float()
            if (own - whole).std() > 0.1 * whole.std((1, 2)).mean():
                return False
        return True

    def grid_for(self, sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
        """The tiles down and across for images of these widths and heights."""
        aspects = np.array([w / h for w, h in sizes]) * self.window_height / self.window_width
        grid = [
            max(1, int(np.median(x) + 0.01), math.ceil(np.quantile(x, 0.95) / _MOST_SQUEEZE))
            for x in (1 / aspects, aspects)
        ]
        while grid[0] * grid[1] > MOST_TILES:
            grid[grid[1] > grid[0]] -= 1
        return grid[0], grid[1]


class WholeView(NamedTuple):
    """How a guard sees all of each image. A modality keeps it as a plain tuple."""

    frame: tuple[int, ...]
    uncropped: bool  # the model's own input is the whole image; never a classifier's
    grid: tuple[int, int] | None  # of the tiles that come beside that input, if any do

    @classmethod
    def of(
        cls, transform: Transform, sizes: Sequence[tuple[int, int]], keep_own: bool
    ) -> "WholeView | None":
        """None if the preprocessing shows all of images of these sizes, and finely enough."""
        width, height = sizes[0]
        shape = transform(Image.new("RGB", sizes[0])).shape
        try:
            if transform(Image.new("RGB", (2 * width, height))).shape != shape:
                return None  # the output follows the image
        except Exception:  # of the user's code, which takes one size and so has nothing to crop
            return None
        *_, height, width = shape
        if (frame := Frame.of(transform, (width, height))) is None:
            warnings.warn(_KEPT, stacklevel=2)
            return None
        grid, crops = frame.grid_for(sizes), not frame.is_needless(transform)
        tiled = grid != (1, 1) or (crops and keep_own)
        view = cls(tuple(frame), crops and not keep_own, grid if tiled else None)
        return view if crops or tiled else None

    def own_picture(self, image: Image.Image) -> Image.Image:
        """What the preprocessing gets, for the model's own input."""
        return Frame(*self.frame).tiles(image, 1, 1)[0] if self.uncropped else image

    def tiles(self, image: Image.Image, transform: Transform) -> Tensor:
        """[down, across, channels, height, width]"""
        assert self.grid is not None
        tiles = np.stack(
            [transform(x).numpy() for x in Frame(*self.frame).tiles(image, *self.grid)]
        )
        return torch.from_numpy(tiles.reshape(*self.grid, *tiles.shape[1:]))


def only_tensor(row: Any) -> Tensor:
    values = list(row.values()) if isinstance(row, Mapping) else [row]
    if len(values) != 1 or np.ndim(values[0]) != 3:
        raise UnsoundError(_UNKNOWN_CROP)
    return as_tensor(values[0])


def with_tiles(row: Any, tiles: Tensor) -> dict[str, Any]:
    """A row that stacks like any other, until `tiles_apart`."""
    return {**(row if isinstance(row, Mapping) else {_UNNAMED: row}), _TILES: tiles}


def tiles_apart(inputs: Inputs) -> Inputs:
    kwargs = dict(inputs.kwargs)
    require(
        _TILES in kwargs,
        "This guard judges the whole of each image, and these tensors have been through the "
        "model's preprocessing. Pass the images themselves, such as a dataset without its "
        "transform, or fit on tensors.",
    )
    tiles, args = kwargs.pop(_TILES), (kwargs.pop(_UNNAMED),) if _UNNAMED in kwargs else ()
    return replace(inputs, args=args, kwargs=kwargs, tiles=tiles)
