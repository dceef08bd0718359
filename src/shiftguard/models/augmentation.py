"""Refusing a preprocessing that is random, however rarely."""

import random
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from shiftguard.core.digests import digest
from shiftguard.errors import require
from shiftguard.modalities import Modality
from shiftguard.models.randomness import generators_kept
from shiftguard.models.witness import witness

_REPEATS = 12
# The word of a Mersenne Twister's state that gives its lowest or highest number, and torch's.
_EXTREMES = ((0, 1e-9), (0x12DD9BB3, 1 - 1e-7))
_RIGGED_WORDS = 300  # of 624, so that a loop which rejects extreme numbers ends


def require_repeatable(modality: Modality) -> None:
    """A step with a small probability shows once the generators give their extreme numbers.

    That a step draws a number proves nothing, since one with a probability of 0 or 1 does too.
    """
    with generators_kept(torch.device("cpu")):
        outputs = {digest(witness(modality, 2)) for _ in range(_REPEATS)}
        draws_otherwise = []
        for word, number in _EXTREMES:
            _rig(word)
            before = torch.get_rng_state()
            with _Rigged(number):
                outputs.add(digest(witness(modality, 2)))
            draws_otherwise.append(not torch.equal(before, torch.get_rng_state()))
    require(
        len(outputs) == 1 and not all(draws_otherwise),
        "preprocess is random: it can give different tensors for the same input, so a verdict "
        "would change from call to call. Pass the one for evaluation, without random crops, flips "
        "or other augmentation.",
    )


def _rig(word: int) -> None:
    state = [word] * _RIGGED_WORDS + [random.getrandbits(32) for _ in range(624 - _RIGGED_WORDS)]
    random.setstate((3, (*state, 0), None))
    np.random.set_state(("MT19937", np.array(state, np.uint32), 0, 0, 0.0))


class _Rigged(TorchFunctionMode):
    """`torch.rand` gives one number, and draws none."""

    def __init__(self, number: float) -> None:
        super().__init__()
        self.number = number

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.rand:
            return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}) | {"generator": torch.Generator()}).fill_(self.number)
