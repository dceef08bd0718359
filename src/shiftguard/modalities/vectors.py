"""Tensors that the model takes as they are: embeddings, or pixels that the user has prepared."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities.base import Modality, Shift, is_ready
from shiftguard.modalities.corruptions import NAMES, Corruption

# On a CPU, small calls stay in the cache and spare the allocator its page faults.
_CPU_PIXELS = 8 * 3 * 224 * 224


class Vectors(Modality, tag="vectors"):
    plural, unit, shifts = "tensors", "pixels", NAMES
    numeric: ClassVar[bool] = True
    columns: ClassVar[tuple[str, ...]] = ("image", "text")

    def decode(self, item: Any) -> Any:
        raise ShiftguardError("no input")

    def split(self, inputs: Inputs) -> tuple[list[Inputs], Tensor | None]:
        main = inputs.main
        if not (main.is_cpu and inputs.are_images and main.numel() > _CPU_PIXELS):
            return [inputs], None
        step = max(1, _CPU_PIXELS // main[0].numel())
        return [inputs.entries(slice(at, at + step)) for at in range(0, len(main), step)], None

    def shift(self, name: str, severity: int) -> Shift:
        return Corruption(self, name, severity, *self.pixel_range() or ())

    def from_json(self, value: Any) -> Any:
        try:
            return np.array(value, dtype=np.float64)
        except (ValueError, TypeError, OverflowError):
            raise ShiftguardError("Each tensor must be numbers in the model's shape.") from None

    def _decode_all(self, items: Sequence[Any]) -> list[Any]:
        require(
            not self.numeric or all(x is None or is_ready(x) for x in items),
            "This model takes only tensors, since its preprocessing is not known. Pass "
            "preprocess=: a transform from a PIL image to a tensor, or a tokenizer.",
        )
        return super()._decode_all(items)


class NamedVectors(Vectors, tag="named-vectors"):
    """Vectors from the columns of a table, which later tables may have in any order."""

    features: list[str]
