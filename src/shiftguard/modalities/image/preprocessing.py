"""Images as a modality, with a preprocessing of timm's, of transformers' or of the user's."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from shiftguard.core import Inputs
from shiftguard.errors import require
from shiftguard.modalities.base import Errors, Items, as_tensor
from shiftguard.modalities.image.channels import takes_grey
from shiftguard.modalities.image.decoding import (
    decode,
    from_base64,
    is_picture_array,
    pixel_count,
)
from shiftguard.modalities.image.values import ValueRange
from shiftguard.modalities.image.whole import WholeView, only_tensor, tiles_apart, with_tiles
from shiftguard.modalities.vectors import Vectors
from shiftguard.parts import fitted


class Images(Vectors):
    plural, columns, numeric, decodes_in_threads = "images", ("image",), False, True
    general_encoder = "facebook/dinov2-small"

    grey: bool = fitted(False)  # the model takes one channel
    value_range: tuple[Any, ...] | None = fitted()  # a `ValueRange`, for more than 8 bits
    view: tuple[Any, ...] | None = fitted()  # a `WholeView`, for a detector of patches

    def with_value_range(self, value_range: tuple[Any, ...] | None) -> Self:
        other = copy.copy(self)
        other.value_range = value_range and tuple(value_range)
        return other

    def with_view(self, view: tuple[Any, ...] | None) -> Self:
        other = copy.copy(self)
        other.view = view and tuple(view)
        return other

    @property
    def tile_grid(self) -> tuple[int, int] | None:
        return WholeView(*self.view).grid if self.view else None

    def whole_view(self, sizes: Sequence[tuple[int, int]], keep_own: bool) -> WholeView | None:
        """With `keep_own`, the model's own input stays as its preprocessing makes it."""
        return WholeView.of(self._pixels, sizes, keep_own)

    def for_model(self, module: nn.Module) -> Self:
        if self.grey or not takes_grey(module, lambda x: self.collate([self.transform(x)])):
            return self
        other = copy.copy(self)
        other.grey = True
        return other

    def needs_decoding(self, item: Any) -> bool:
        return is_picture_array(item) or super().needs_decoding(item)

    def picture(self, item: Any, at_least: int | None = None) -> Image.Image:
        """In RGB, as a person would see it."""
        return decode(item, at_least, ValueRange(*self.value_range) if self.value_range else None)

    def decode(self, item: Any) -> Any:
        return self.transform(self.picture(item, self._at_least()))

    def _decode_row(self, item: Any) -> Any:
        """`decode` stays in RGB, so that a preprocessing can be compared without its model."""
        if not (self.grey or self.view):
            return self.decode(item)
        picture = self.picture(item, self._at_least())
        if not self.view:
            return self._transformed(picture)
        view = WholeView(*self.view)
        row = self._transformed(view.own_picture(picture))
        return with_tiles(row, view.tiles(picture, self._pixels)) if view.grid else row

    def _transformed(self, picture: Image.Image) -> Any:
        return self.transform(picture.convert("L") if self.grey else picture)

    def _pixels(self, picture: Image.Image) -> Tensor:
        return only_tensor(self._transformed(picture))

    def _prepare(self, items: Items) -> tuple[Inputs | None, Errors]:
        inputs, errors = super()._prepare(items)
        return tiles_apart(inputs) if inputs is not None and self.tile_grid else inputs, errors

    def _mapped_row(self, inputs: Inputs, function: Any) -> Any:
        row = super()._mapped_row(inputs, function)
        if inputs.tiles is None:
            return row
        tiles = torch.stack([as_tensor(function(x)) for x in inputs.tiles.flatten(0, 2)])
        return with_tiles(row, tiles.unflatten(0, inputs.tiles.shape[1:3]))

    def _at_least(self) -> int | None:
        return None

    def transform(self, image: Image.Image) -> Any:
        """[channels, height, width]"""
        raise NotImplementedError

    def example(self) -> Image.Image:
        return Image.new("RGB", (256, 256))

    def from_cell(self, value: Any, folder: Path) -> Any:
        if isinstance(value, str):
            return folder / value.strip() if value.strip() else None
        return value

    def from_json(self, value: Any) -> bytes:
        return from_base64(value)

    def size(self, item: Any) -> int:
        return pixel_count(item) if isinstance(item, bytes) else 0

    def pixel_range(self) -> tuple[Tensor, Tensor]:
        black, white = (
            self.collate([self._decode_row(Image.new("RGB", (256, 256), colour))]).main[0]
            for colour in ("black", "white")
        )
        return tuple(x.flatten(1).median(1).values[:, None, None] for x in (black, white))  # type: ignore[return-value]


class TimmTransform(Images, tag="timm-transform"):
    """The few timm configurations that are no `ImageRecipe`."""

    config: dict[str, Any]

    @cached_property
    def _transform(self) -> Callable[[Image.Image], Tensor]:
        from timm.data import create_transform

        return create_transform(**self.config)  # type: ignore[no-any-return]

    def transform(self, image: Image.Image) -> Tensor:
        return self._transform(image.convert("L") if self.config["input_size"][0] == 1 else image)


class HubProcessor(Images, tag="hub-processor"):
    """An image processor of the transformers library."""

    config: dict[str, Any]

    @cached_property
    def _processor(self) -> Any:
        import transformers

        name = str(self.config.get("image_processor_type"))
        kind = getattr(transformers, name, None) if "ImageProcessor" in name else None
        require(kind, f"transformers has no image processor {name!r}. Upgrade transformers.")
        return kind.from_dict(self.config)  # type: ignore[union-attr]

    def transform(self, image: Image.Image) -> Mapping[str, Tensor]:
        return {name: x[0] for name, x in self._processor(image, return_tensors="pt").items()}


class ImageFunction(Images):
    user_code = True
    function: Callable[[Any], Any]

    def transform(self, image: Image.Image) -> Any:
        return self.function(image)
