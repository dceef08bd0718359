"""Telling a model that takes one channel from one that takes three."""

import math
from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor, nn

from shiftguard.core import Inputs

_USUAL_SIDES = (224, 64, 32, 28)  # for a preprocessing that does not resize


def takes_grey(module: nn.Module, prepare: Callable[[Image.Image], Inputs]) -> bool:
    """Its first layer hints at it, and a trial decides: a model may make the grey itself."""
    first = next((x for x in module.modules() if isinstance(x, nn.Conv2d | nn.Linear)), None)
    if first is None or (isinstance(first, nn.Conv2d) and first.in_channels != 1):
        return False
    sides, weight = [*_USUAL_SIDES], first.weight
    if isinstance(first, nn.Linear):
        sides.append(math.isqrt(first.in_features))

    def runs(mode: str, side: int) -> bool:
        try:
            inputs = prepare(Image.new(mode, (side, side))).to(weight.device, weight.dtype)
            with torch.no_grad():
                output = module(*inputs.args, **inputs.kwargs)
        except Exception:  # of the user's code, for an input that it is not made for
            return False
        # `view(-1, 784)` takes three channels for three rows.
        return not (isinstance(output, Tensor) and output.ndim > 1 and len(output) > 1)

    if any(runs("RGB", side) for side in sides):
        return False
    return isinstance(first, nn.Conv2d) or any(runs("L", side) for side in sides)
