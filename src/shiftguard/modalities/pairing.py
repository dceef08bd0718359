"""A second encoder's inputs, made from the same rows as the model's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.errors import require
from shiftguard.modalities.base import Errors, Items, Modality, Shifted
from shiftguard.modalities.image.preprocessing import Images
from shiftguard.modalities.image.recipe import ImageRecipe

_COLOUR = (200, 100, 30)


def same_inputs(_: Modality, items: Items, inputs: Inputs, errors: Errors) -> tuple[Inputs, Errors]:
    """For an encoder that has no preprocessing of its own."""
    return replace(inputs, encoder=inputs), errors


@dataclass(frozen=True)
class OwnInputs:
    """For an encoder with its own preprocessing. A row is usable if both can read it."""

    encoder: Modality

    def __call__(
        self, model: Modality, items: Items, inputs: Inputs, errors: Errors
    ) -> tuple[Inputs | None, Errors]:
        encoder = self.encoder
        if isinstance(model, Images) and isinstance(encoder, Images):
            encoder = encoder.with_value_range(model.value_range)
        theirs, failures = encoder.prepare(_originals(model, items, inputs, errors))
        reasons = (failure and f"for the encoder, {failure}" for failure in failures)
        errors = [error or next(reasons) for error in errors]
        if theirs is None:
            return None, errors
        if any(failures):
            inputs = inputs[torch.tensor([failure is None for failure in failures])]
        return replace(inputs, encoder=theirs), errors


def _originals(model: Modality, items: Items, inputs: Inputs, errors: Errors) -> list[Any]:
    """The usable rows as they were before the model's preprocessing."""
    if isinstance(items, Tensor | Mapping):
        rows: list[Any] = list(inputs.main)
        ready = [True] * len(rows)
    else:
        rows = list(compress(items, (error is None for error in errors)))
        ready = [isinstance(row, Shifted) or not model.needs_decoding(row) for row in rows]
    if not any(ready):
        return rows
    # The encoder would score a cropped or resized copy on another scale than the threshold's.
    whole = isinstance(model, ImageRecipe) and not (model.resize or model.crop)
    require(
        isinstance(model, Images)
        and inputs.are_images
        and (whole or all(isinstance(row, Shifted) for row in compress(rows, ready))),
        f"The encoder reads {model.plural} with its own preprocessing, and these tensors have "
        f"been through the model's. Pass the {model.plural} themselves, such as a dataset without "
        "its transform, or leave encoder= out.",
    )
    assert isinstance(model, Images)
    pictures = _pictures(model, inputs.main)
    return [x if made else row for row, x, made in zip(rows, pictures, ready, strict=True)]


def _pictures(model: Images, values: Tensor) -> list[Image.Image]:
    """Undoes the model's normalisation."""
    black, white = model.pixel_range()

    def pixels(rows: Tensor) -> Tensor:
        shares = (rows.cpu().float() - black) / (white - black)
        return (255 * shares).round().clamp(0, 255).byte().expand(-1, 3, -1, -1)

    if len(black) == 3:
        plain = model.collate([model.decode(Image.new("RGB", (256, 256), _COLOUR))]).main
        require(
            np.allclose(pixels(plain)[0].flatten(1).median(1).values, _COLOUR, atol=1),
            "The model's preprocessing changes colours in a way that cannot be undone for the "
            "encoder. Pass shifted files with shifted= (--shifted), or leave encoder= out.",
        )
    return [Image.fromarray(x) for x in pixels(values).permute(0, 2, 3, 1).contiguous().numpy()]
