"""The few rows on which a model's head, its quirks and a faster way to run it are found."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shiftguard.core import Inputs, Signals, widen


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


def alike(ours: Signals, theirs: Signals, dtype: torch.dtype) -> bool:
    """Whether the features and the logits differ only by the rounding of a model in `dtype`."""
    return all(
        x.shape == y.shape and (x - y).norm() <= rounding_of(dtype) * y.norm()
        for x, y in ((ours.features, theirs.features), (ours.logits, theirs.logits))
        if x is not None and y is not None
    )


def varied(batch: Inputs) -> Inputs:
    """With noise, since blank or like images would hide a difference. It keeps their range."""
    pixels = batch.main
    low, high = pixels.aminmax()
    if low == high:
        low, high = low.clamp_max(0), high.clamp_min(1)
    noise = torch.rand(pixels.shape, generator=torch.Generator().manual_seed(0)).to(pixels)
    return batch.with_main(pixels.lerp(low.lerp(high, noise), 0.25))


def rounding_of(dtype: torch.dtype) -> float:
    """The relative difference that two ways to compute one thing may show."""
    return max(1e-4, 8 * torch.finfo(dtype).eps)


def same_columns(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], dtype: torch.dtype
) -> bool:
    """Whether they differ only by the rounding of a model in `dtype`, or of their own type."""

    def close(x: Tensor, y: Tensor) -> bool:
        if x.shape != y.shape or not y.is_floating_point():
            return torch.equal(x, y)
        same_gaps = torch.equal(x.isfinite(), y.isfinite())
        rounding = max(rounding_of(dtype), rounding_of(y.dtype))
        x, y = (z.nan_to_num(0, 0, 0) for z in (x, y)) if same_gaps else (x, y)
        return bool(widen(x - y).norm() <= rounding * widen(y).norm())

    return ours.keys() == theirs.keys() and all(close(ours[x], theirs[x]) for x in ours)
