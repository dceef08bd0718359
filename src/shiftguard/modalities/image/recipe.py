"""The usual preprocessing of an image as a few numbers, and the quick ways to carry it out."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.modalities import workers
from shiftguard.modalities.base import as_tensor, stack
from shiftguard.modalities.image import jpegs
from shiftguard.modalities.image.preprocessing import Images

_WORTH_PROCESSES = 1024  # rows in threads; a worker takes seconds to start
_CPU = torch.device("cpu")

Size = tuple[int, int]  # width and height


class _Crop(NamedTuple):
    """A row that is normalised on the device, so that a quarter of the bytes travel."""

    pixels: Any  # [3, height, width] of uint8


class ImageRecipe(Images, tag="image-recipe"):
    """Resize, crop the centre, scale to 0-1 and normalise, as timm and torchvision do."""

    resize: list[int] | None  # [short side] or [height, width]
    crop: list[int] | None  # [height, width]
    interpolation: str
    mean: list[float]
    std: list[float]
    draft: bool = False  # decode large JPEGs at a reduced size
    # JPEGs of so many pixels go to TorchCodec. It is saved, since the threshold depends on it.
    codec_from: int | None = None

    device: ClassVar[torch.device] = _CPU  # this and the next are no fields to save
    rows_in_threads: ClassVar[int] = 0

    def on_device(self, device: torch.device) -> Self:
        other = copy.copy(self)
        vars(other)["device"] = device if device.type == "cuda" else _CPU
        return other

    def quickest_for(self, device: torch.device) -> Self:
        on_gpu = device.type == "cuda" and jpegs.can_decode(device)
        return replace(self, codec_from=0 if on_gpu else jpegs.LARGE).on_device(device)

    def _at_least(self) -> int | None:
        # Twice the final size leaves the resampling filter something to smooth.
        return 2 * max(self.resize) if self.draft and self.resize else None

    def transform(self, image: Image.Image) -> Any:
        return self._normalised(self._cropped(image))

    def _geometry(self, size: Size) -> tuple[Size, tuple[int, int, int, int]]:
        """What an image is resized to, and the box that is then cut out."""
        if self.resize and len(self.resize) == 1:
            size = (
                int(self.resize[0] * size[0] / min(size)),
                int(self.resize[0] * size[1] / min(size)),
            )
        elif self.resize:
            size = self.resize[1], self.resize[0]
        height, width = self.crop or size[::-1]
        spares = size[0] - width, size[1] - height
        left, top = (round(spare / 2) if spare >= 0 else int(spare / 2) for spare in spares)
        return size, (left, top, left + width, top + height)

    def _cropped(self, image: Image.Image) -> Any:
        size, box = self._geometry(image.size)
        image = image.resize(size, Image.Resampling[self.interpolation.upper()]).crop(box)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def _normalised(self, crop: Any) -> Any:
        # NumPy, since torch would start a team of threads beside the model's.
        pixels = np.asarray(crop).astype(np.float32, order="C")
        pixels /= np.float32(255)
        pixels -= np.array(self.mean, np.float32)[:, None, None]
        pixels /= np.array(self.std, np.float32)[:, None, None]
        return pixels

    @property
    def _is_plain(self) -> bool:
        resizes = self.resize and self.interpolation in ("bilinear", "bicubic")
        return bool(resizes) and not (self.grey or self.view or self.draft)

    @property
    def _in_batches(self) -> bool:
        return self._is_plain and (self.codec_from == 0 or self.device != _CPU)

    def _decode_row(self, item: Any) -> Any:
        if self._in_batches:
            return _Crop(self._cropped(self.picture(item)))
        crop = self._jpeg_crops([item])[0]
        return super()._decode_row(item) if crop is None else self._normalised(crop)

    def _decode_all(self, items: Sequence[Any]) -> list[Any]:
        if not self._in_batches:
            return super()._decode_all(items)
        crops = self._jpeg_crops(items)
        others = [item for item, crop in zip(items, crops, strict=True) if crop is None]
        files = all(map(self.needs_decoding, others)) and len(others) > 1
        if files and self.device != _CPU and self.rows_in_threads > _WORTH_PROCESSES:
            rows = iter(workers.in_processes(self._row_or_error, others))
        else:
            vars(self)["rows_in_threads"] = self.rows_in_threads + len(others)
            rows = iter(super()._decode_all(others))
        return [next(rows) if crop is None else _Crop(crop) for crop in crops]

    def _jpeg_crops(self, items: Sequence[Any]) -> list[Tensor | None]:
        """None for a row that is Pillow's. That depends on the file alone, and not on its batch."""
        crops: list[Tensor | None] = [None] * len(items)
        if self.codec_from is None or not self._is_plain:
            return crops
        files = {
            at: x for at, item in enumerate(items) if (x := jpegs.Jpeg.of(item, self.codec_from))
        }
        device = self.device if self.codec_from == 0 and jpegs.can_decode(self.device) else _CPU
        for (at, file), pixels in zip(
            files.items(), jpegs.decoded([*files.values()], device), strict=True
        ):
            size, (left, top, right, bottom) = self._geometry(file.size)
            if pixels is not None and right - left <= size[0] and bottom - top <= size[1]:
                crops[at] = jpegs.resized(pixels, size, self.interpolation)[
                    :, top:bottom, left:right
                ]
        return crops

    def collate(self, rows: list[Any]) -> Inputs:
        if not any(isinstance(row, _Crop) for row in rows):
            return super().collate(rows)
        if not all(isinstance(row, _Crop) for row in rows):  # some are tensors of the user's
            return stack(
                [
                    self.collate([x]).main[0].cpu() if isinstance(x, _Crop) else as_tensor(x)
                    for x in rows
                ]
            )
        crops = [as_tensor(row.pixels) for row in rows]
        if not all(crop.is_cpu for crop in crops):
            crops = [crop.to(self.device) for crop in crops]
        pixels = stack(crops).main.to(self.device)
        scale, mean, std = (
            torch.tensor(x, dtype=torch.float32, device=self.device).view(-1, 1, 1)
            for x in (255, self.mean, self.std)
        )
        return Inputs(((pixels / scale - mean) / std,), decoded_on_device=self.codec_from == 0)


def as_recipe(transform: Any) -> ImageRecipe | None:
    """Reads a torchvision preset, or a Compose of Resize, CenterCrop, ToTensor and Normalize."""
    if type(transform).__name__ == "ImageClassification":
        return ImageRecipe(
            list(transform.resize_size),
            list(transform.crop_size) * 2,
            transform.interpolation.value,
            list(transform.mean),
            list(transform.std),
        )
    listed = getattr(transform, "transforms", None)
    listed = listed if isinstance(listed, list) else [transform]
    steps = {type(step).__name__.removeprefix("Maybe"): step for step in listed}
    usual = [name for name in ("Resize", "CenterCrop", "ToTensor", "Normalize") if name in steps]
    stock = all(type(step).__module__.startswith(("torchvision.", "timm.")) for step in listed)
    if not stock or list(steps) != usual or len(steps) < len(listed) or "ToTensor" not in steps:
        return None
    resize, crop, normalise = (steps.get(x) for x in ("Resize", "CenterCrop", "Normalize"))
    interpolation = getattr(resize.interpolation, "value", None) if resize else "bilinear"
    if interpolation not in ("bilinear", "bicubic", "lanczos") or (resize and resize.max_size):
        return None
    return ImageRecipe(
        np.ravel(resize.size).tolist() if resize else None,
        list(crop.size) if crop else None,
        interpolation,
        torch.as_tensor(normalise.mean if normalise else 0.0).flatten().tolist(),
        torch.as_tensor(normalise.std if normalise else 1.0).flatten().tolist(),
    )
