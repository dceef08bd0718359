"""A few numbers for each input, which are close for inputs that are nearly the same."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core.inputs import Inputs
from shiftguard.core.signals import Ragged
from shiftguard.core.stats.segments import row_sums

SIDE = 6
SKETCH = "sketch"  # its name among the extras of the rows that `fit` keeps
_BUCKETS = 4099


def layout(pixels: Tensor) -> Tensor:
    """[rows, SIDE²]: the mean of each region of an image."""
    step = max(1, min(pixels.shape[2:]) // (4 * SIDE))
    return F.adaptive_avg_pool2d(pixels[:, :, ::step, ::step].float().mean(1), SIDE).flatten(1)


def sketch(inputs: Inputs) -> Tensor:
    """[rows, SIDE²]: an image's layout, a text's bag of tokens, or a vector's projection."""
    if inputs.are_images:
        return layout(inputs.main)
    main = inputs.main.cpu()
    if main.is_floating_point() or inputs.mask is None or main.shape != inputs.mask.shape:
        values = main.flatten(1).float()
        return values @ _directions()[torch.arange(values.shape[1]) % _BUCKETS]
    tokens = Ragged.from_padded(main, inputs.mask.cpu())
    bags = row_sums(Ragged(_directions()[tokens.values % _BUCKETS], tokens.lengths))
    bags = bags if inputs.windows is None else row_sums(Ragged(bags, inputs.windows))
    return F.normalize(bags, dim=1)


@cache
def _directions() -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(_BUCKETS, SIDE**2, generator=torch.Generator().manual_seed(0))
