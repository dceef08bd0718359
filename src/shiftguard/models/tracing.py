"""What the first rows show about a model: its head, its quirks, and a faster way to run it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shiftguard.core import Inputs, Signals
from shiftguard.errors import ShiftguardError


def first_rows(inputs: Inputs, signature: dict[str, Any] | None) -> Inputs:
    """A copy of two rows, in the shape that the model was fitted on if that is known."""
    example = replace(inputs[torch.arange(min(2, len(inputs)))], keep_output=False)
    main = example.main
    if signature and len(signature) == 1 and main.is_floating_point():
        (spec,) = signature.values()
        if list(main.shape[1:]) != spec["shape"]:
            return example.with_main(main.new_ones(len(main), *spec["shape"]))
    return example.with_main(main.clone())


def repeated(inputs: Inputs, entries: int) -> Inputs:
    """A batch of that size, from the first entries of `inputs`."""
    return inputs.entries(torch.arange(entries) % len(inputs.main))


def columns(signals: Signals) -> list[Tensor]:
    return [x for x in (signals.features, signals.logits) if x is not None]


def loses_batch_axis(tensors: Callable[[], list[Any]]) -> bool:
    """Whether a pass over one row fails to give `tensors` of one row, as after a `.squeeze()`."""
    with suppress(ShiftguardError):
        return any(isinstance(x, Tensor) and x.shape[:1] != (1,) for x in tensors())
    return True
