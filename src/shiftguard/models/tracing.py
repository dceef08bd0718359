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
    if example.windows is not None and not _close_alike(example):
        example = replace(example.entries(slice(1)), windows=example.windows.new_ones(1))
    main = example.main
    if signature and len(signature) == 1 and main.is_floating_point():
        (spec,) = signature.values()
        if list(main.shape[1:]) != spec["shape"]:
            return example.with_main(main.new_ones(len(main), *spec["shape"]))
    return example.with_main(main.clone())


def _close_alike(windows: Inputs) -> bool:
    """False if some spell the token that closes them all, so that they may not share a call."""
    assert windows.mask is not None
    rows = windows.main[windows.mask.bool()].split(windows.mask.sum(1).tolist())
    closing = {int(ids[-1]) for ids in rows}
    return len(closing) > 1 or len({int((ids == ids[-1]).sum()) for ids in rows}) == 1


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
