"""What a preprocessing makes of fixed examples. It shows one that has been changed."""

import copy
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from shiftguard.modalities import Images, Modality, Texts

Witness = list[tuple[str, Tensor]]  # for each tensor that comes out: its shape, and some values

_TEXT = "The cat, a red DOG and one Café's 42 birds don't run!  Where is my card?\n"
_KEPT_VALUES = 1021
_ROUNDING = 2e-3  # of the values' spread: resampling differs a little from one CPU to another


def witness(modality: Modality, examples: int | None = None) -> Witness:
    """Of all the examples, or of the first few."""
    return [entry for x in _examples(modality)[:examples] for entry in _seen(modality, x)]


def agree(first: Witness, second: Witness) -> bool:
    def close(ours: Tensor, theirs: Tensor) -> bool:
        if not (ours.is_floating_point() and theirs.is_floating_point()):
            return torch.equal(ours.cpu(), theirs.cpu())
        ours, theirs = ours.cpu().nan_to_num(), theirs.cpu().nan_to_num()
        return bool((ours - theirs).abs().mean() <= _ROUNDING * ours.std(correction=0) + 1e-7)

    same_shapes = [shape for shape, _ in first] == [shape for shape, _ in second]
    return same_shapes and all(close(x[1], y[1]) for x, y in zip(first, second, strict=True))


def _examples(modality: Modality) -> list[Any]:
    """The later ones are for functions that fail on the first, and for limits on length."""
    if isinstance(modality, Texts):
        return [_TEXT, "a", _TEXT * 400]
    if not isinstance(modality, Images):
        return []
    y, x, channel = np.indices((256, 344, 3))
    pixels = (x * x * (channel + 1) // 97 + y * (3 - channel) + 64 * ((x // 3 + y // 5) % 2)) % 256
    wide = Image.fromarray(pixels.astype(np.uint8))
    return [wide, wide.crop((0, 0, 256, 256))]


def _seen(modality: Modality, example: Any) -> Witness:
    try:
        inputs = modality.collate([modality.decode(copy.copy(example))])
    except Exception:  # a user's function need not take every input
        return [("fails", torch.zeros(1))]
    seen = []
    for name, values in sorted(inputs.kwargs.items()) or enumerate(inputs.args):
        if isinstance(values, Tensor) and values.numel():
            flat = values.detach().cpu().flatten()
            flat = flat[:: len(flat) // _KEPT_VALUES | 1]
            wide = flat.float() if flat.is_floating_point() else flat.long()
            seen.append((f"{name} {tuple(values.shape)}", wide.clone()))
    return seen
