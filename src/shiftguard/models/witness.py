"""What a preprocessing makes of fixed examples. It shows one that is random, or is another."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from shiftguard.core.digests import digest
from shiftguard.errors import require
from shiftguard.modalities import Images, Modality, Texts

Witness = list[tuple[str, Tensor]]  # for each tensor that comes out: its shape, and some values

_TEXT = "The cat, a red DOG and one Café's 42 birds don't run!  Where is my card?\n"
_KEPT_VALUES = 1021
_ROUNDING = 2e-3  # of the values' spread: resampling differs a little from one CPU to another
_REPEATS = 12


def witness(modality: Modality) -> Witness:
    return [entry for example in _examples(modality) for entry in _seen(modality, example)]


def agree(first: Witness, second: Witness) -> bool:
    def close(ours: Tensor, theirs: Tensor) -> bool:
        if not (ours.is_floating_point() and theirs.is_floating_point()):
            return torch.equal(ours.cpu(), theirs.cpu())
        ours, theirs = ours.cpu().nan_to_num(), theirs.cpu().nan_to_num()
        return bool((ours - theirs).abs().mean() <= _ROUNDING * ours.std(correction=0) + 1e-7)

    same_shapes = [shape for shape, _ in first] == [shape for shape, _ in second]
    return same_shapes and all(close(x[1], y[1]) for x, y in zip(first, second, strict=True))


def require_repeatable(modality: Modality) -> None:
    """A rare change shows in the global generators, and one from another in the output."""
    examples = _examples(modality)
    outputs: dict[int, set[str]] = {}
    with generators_kept():
        drawing = set(_states())
        for _ in range(_REPEATS):
            before = _states()
            for number, example in enumerate(examples[:2]):
                outputs.setdefault(number, set()).add(digest(_seen(modality, example)))
            # In every round, since another thread may draw too.
            drawing &= {name for name, state in _states().items() if state != before[name]}
    cause = f"it draws from the generator of {min(drawing)}" if drawing else None
    if any(len(seen) > 1 for seen in outputs.values()):
        cause = "it gives different tensors for the same input"
    require(
        not cause,
        f"preprocess is random: {cause}, so a verdict would change from call to call. Pass the one "
        "for evaluation, without random crops, flips or other augmentation.",
    )


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leaves the global generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _states() -> dict[str, Any]:
    numpy, pytorch = digest(np.random.get_state(legacy=False)), digest(torch.get_rng_state())
    return {"random": random.getstate(), "NumPy": numpy, "torch": pytorch}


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
