"""Plain JPEGs through torchvision, which decodes a batch on a GPU, and resizes ten times as fast as
Pillow on a CPU. Any other file is left to Pillow, which also names what is wrong with one."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import ExifTags, Image
from torch import Tensor
from torch.nn import functional as F

from shiftguard.modalities.image.decoding import require_size

LARGE = 4_000_000  # pixels; smaller files gain too little on a CPU to give up Pillow's last bit
_PIXELS_A_BYTE = 64  # so that small files need not be opened
_MOST_BYTES = 2**27
_AT_ONCE = {"cpu": 0, "cuda": 2**26}  # pixels
_END = b"\xff\xd9"  # which a file that was cut short lacks
# By EXIF's orientation: the axes to flip, after a transpose from 5 on.
_FLIPS = {1: (), 2: (2,), 3: (1, 2), 4: (1,), 5: (), 6: (2,), 7: (1, 2), 8: (1,)}


class Jpeg(NamedTuple):
    content: bytes
    size: tuple[int, int]  # upright: width and height
    orientation: int

    @classmethod
    def of(cls, item: Any, least_pixels: int) -> "Jpeg | None":
        if not isinstance(item, str | Path | bytes):
            return None
        with suppress(Exception):  # Pillow fails in many ways on damaged files
            size = len(item) if isinstance(item, bytes) else Path(item).stat().st_size
            if least_pixels // _PIXELS_A_BYTE <= size <= _MOST_BYTES:
                return cls._of(
                    item if isinstance(item, bytes) else Path(item).read_bytes(), least_pixels
                )
        return None

    @classmethod
    def _of(cls, content: bytes, least_pixels: int) -> "Jpeg | None":
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
            (width, height), mode = image.size, image.mode
            turn = image.getexif().get(ExifTags.Base.Orientation, 1)
        require_size(width, height)
        plain = mode == "RGB" and turn in _FLIPS and content.endswith(_END)
        if not plain or width * height < least_pixels:
            return None
        return cls(content, (height, width) if turn > 4 else (width, height), turn)

    def resized(self, pixels: Tensor, size: tuple[int, int], interpolation: str) -> Tensor:
        """Upright, as [3, height, width] of uint8. Only a CPU resizes whole numbers."""
        turned = self.orientation > 4
        values = pixels[None] if pixels.is_cpu else pixels[None].float()
        values = F.interpolate(
            values, size if turned else size[::-1], mode=interpolation, antialias=True
        )[0]
        values = values if pixels.is_cpu else values.round_().clamp_(0, 255).byte()
        values = values.mT if turned else values
        return values.flip(flips) if (flips := _FLIPS[self.orientation]) else values


def decoded(files: Sequence[Jpeg], device: torch.device) -> Iterator[Tensor | None]:
    """Each file's pixels as they are stored, or None if it is damaged."""
    group, pixels = [], 0
    for at, file in enumerate(files, 1):
        group.append(torch.frombuffer(bytearray(file.content), dtype=torch.uint8))
        pixels += file.size[0] * file.size[1]
        if pixels > _AT_ONCE[device.type] or at == len(files):
            yield from _together(group, device)
            group, pixels = [], 0


def _together(group: list[Tensor], device: torch.device) -> list[Tensor | None]:
    from torchvision.io import ImageReadMode, decode_jpeg

    try:
        return list(decode_jpeg(group, ImageReadMode.RGB, device))
    except RuntimeError:
        return [x for one in group for x in _together([one], device)] if group[1:] else [None]
