"""Shifts that are applied to a row: by name, or as the user's own function."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shiftguard.data.objects import as_tensor
from shiftguard.errors import require
from shiftguard.evaluation.corruptions import CORRUPTIONS, TUNING_CORRUPTIONS, corrupt
from shiftguard.evaluation.samples import prepare_items
from shiftguard.evaluation.text_shifts import TEXT_SHIFTS, shift_text
from shiftguard.models import TappedModel
from shiftguard.models.vision import ImagePreprocess

CLEAN = "clean"
_USUAL_CORRUPTIONS = ("gaussian_noise", "defocus_blur", "fog", "contrast")  # one of each family
_USUAL_TEXT_SHIFTS = ("typos", "random_case", "dropped_words", "upper_case")
_OWN = "Pass shifted data of your own with shifted= (--shifted)."


class Shift:
    """This one changes nothing."""

    def apply(self, item: Any, seed: int) -> Any:
        """The costly step, whose result is small enough to keep."""
        return item

    def finish(self, shifted: Any) -> Any:
        """A row that the model's preprocessing takes."""
        return shifted


@dataclass(frozen=True)
class TextShift(Shift):
    name: str
    severity: int

    def apply(self, item: Any, seed: int) -> Any:
        require(
            isinstance(item, str), f"{self.name} changes texts, and these rows are tokens. {_OWN}"
        )
        return shift_text(item, self.name, self.severity, seed)


@dataclass(frozen=True)
class OwnShift(Shift):
    """A function of one text, or of one row as the model takes it."""

    model: TappedModel
    function: Callable[[Any], Any]

    def apply(self, item: Any, seed: int) -> Any:
        if isinstance(item, str) and self.model.modality == "text":
            return self.function(item)
        return _map_main(_as_model_takes(self.model, item), self.function)


@dataclass(frozen=True)
class Corruption(Shift):
    """Corrupts the cropped pixels, between undoing the normalisation and doing it again."""

    model: TappedModel
    name: str
    severity: int
    black: Tensor
    white: Tensor

    def apply(self, item: Any, seed: int) -> Any:
        return _map_main(_as_model_takes(self.model, item), lambda x: self._corrupt(x, seed))

    def finish(self, shifted: Any) -> Any:
        return _map_main(shifted, lambda x: self.black + x / 255 * (self.white - self.black))

    def _corrupt(self, values: Tensor, seed: int) -> Tensor:
        require(
            values.ndim == 3 and len(values) in (1, 3) and values.is_floating_point(),
            f"{self.name} needs grey or RGB images as floats, channels first, and these rows have "
            f"the shape {tuple(values.shape)}. {_OWN}",
        )
        pixels = (255 * (values.float() - self.black) / (self.white - self.black)).round()
        require(
            pixels.min() >= -1 and pixels.max() <= 256,
            f"{self.name} needs pixels, and these tensors are normalised in an unknown way. "
            "Pass preprocess=, the transform that made them.",
        )
        image = np.ascontiguousarray(pixels.clamp(0, 255).byte().expand(3, -1, -1).permute(1, 2, 0))
        corrupted = as_tensor(corrupt(image, self.name, self.severity, seed)).permute(2, 0, 1)
        if len(values) == 1:
            return corrupted.float().mean(0, keepdim=True).round().byte()
        return corrupted.contiguous()


def named_shifts(
    model: TappedModel, names: Iterable[str] | None, severity: int
) -> dict[str, Shift]:
    """A name may carry its own severity, as in "fog:2". None gives the usual ones."""
    text = model.modality == "text"
    every = TEXT_SHIFTS if text else CORRUPTIONS
    known = TEXT_SHIFTS if text else (*CORRUPTIONS, *TUNING_CORRUPTIONS)
    black, white = torch.tensor(0.0), torch.tensor(1.0)
    if isinstance(model.preprocess, ImagePreprocess):
        black, white = model.preprocess.pixel_range()
    shifts: dict[str, Shift] = {}
    for given in (_USUAL_TEXT_SHIFTS if text else _USUAL_CORRUPTIONS) if names is None else names:
        wanted, colon, own = str(given).strip().lower().replace("-", "_").partition(":")
        level = own if colon else str(severity)
        require(level in set("12345"), f"The severity of {given!r} must be 1 to 5, not {level}.")
        require(
            wanted in (*known, "all", CLEAN),
            f"There is no shift named {given!r} for this model. Choose from: all, "
            f"{', '.join(known)}. {_OWN}",
        )
        for name in {"all": every, CLEAN: ()}.get(wanted, (wanted,)):
            shifts[name + colon + own] = (
                TextShift(name, int(level))
                if text
                else Corruption(model, name, int(level), black, white)
            )
    return shifts


def _as_model_takes(model: TappedModel, item: Any) -> Any:
    inputs = prepare_items(model, [item]).inputs
    assert inputs is not None
    return {name: x[0] for name, x in inputs.kwargs.items()} or inputs.main[0]


def _map_main(row: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if not isinstance(row, Mapping):
        return function(row)
    name = "pixel_values" if "pixel_values" in row else next(iter(row))
    return {**row, name: function(row[name])}
