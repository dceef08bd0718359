"""Plain JPEGs through TorchCodec, which decodes a batch on a GPU. On a CPU its tensors are resized
ten times as fast as Pillow's images. Any other file is Pillow's, which also names its fault."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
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
_MOST_SHRINKING = 40  # on a GPU, whose shared memory must hold the filter
_END = b"\xff\xd9"  # which a file that was cut short lacks
_UPRIGHT, _ON_ITS_SIDE = 1, (6, 8)  # EXIF's orientations


class Jpeg(NamedTuple):
    content: bytes
    size: tuple[int, int]  # upright: width and height

    @classmethod
    def of(cls, item: Any, least_pixels: int) -> "Jpeg | None":
        if not isinstance(item, str | Path | bytes):
            return None
        with suppress(Exception):  # Pillow fails in many ways on damaged files
            length = len(item) if isinstance(item, bytes) else Path(item).stat().st_size
            if least_pixels // _PIXELS_A_BYTE <= length <= _MOST_BYTES:
                content = item if isinstance(item, bytes) else Path(item).read_bytes()
                return cls._of(content, least_pixels)
        return None

    @classmethod
    def _of(cls, content: bytes, least_pixels: int) -> "Jpeg | None":
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
            (width, height), mode = image.size, image.mode
            turn = image.getexif().get(ExifTags.Base.Orientation, _UPRIGHT)
        require_size(width, height)
        if mode != "RGB" or not content.endswith(_END) or width * height < least_pixels:
            return None
        if turn in _ON_ITS_SIDE and width != height:  # its shape will show that it was turned
            return cls(content, (height, width))
        return cls(content, (width, height)) if turn == _UPRIGHT else None


@cache
def can_decode(device: torch.device) -> bool:
    """Not every build of TorchCodec has nvJPEG."""
    Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "jpeg")
    return _together([Jpeg(file.getvalue(), (16, 16))], device)[0] is not None


def decoded(files: Sequence[Jpeg], device: torch.device) -> Iterator[Tensor | None]:
    """Each file as [3, height, width] of uint8, or None if it is damaged."""
    group, pixels = [], 0
    for at, file in enumerate(files, 1):
        group.append(file)
        pixels += file.size[0] * file.size[1]
        if pixels > _AT_ONCE[device.type] or at == len(files):
            yield from _together(group, device)
            group, pixels = [], 0


def resized(pixels: Tensor, size: tuple[int, int], interpolation: str) -> Tensor:
    """To this width and height. Only a CPU resizes whole numbers."""
    if max(pixels.shape[2] / size[0], pixels.shape[1] / size[1]) > _MOST_SHRINKING:
        pixels = pixels.cpu()
    values = pixels[None] if pixels.is_cpu else pixels[None].float()
    values = F.interpolate(values, size[::-1], mode=interpolation, antialias=True)[0]
    return values if pixels.is_cpu else values.round_().clamp_(0, 255).byte()


def _together(group: list[Jpeg], device: torch.device) -> list[Tensor | None]:
    from torchcodec.decoders import decode_jpeg

    try:
        found = decode_jpeg([file.content for file in group], device=device)
    except RuntimeError:
        return [x for one in group for x in _together([one], device)] if group[1:] else [None]
    return [
        x if x.shape[:0:-1] == file.size else None for x, file in zip(found, group, strict=True)
    ]
