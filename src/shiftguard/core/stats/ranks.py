"""Order statistics."""

import torch
from torch import Tensor


def auroc(known: Tensor, unknown: Tensor) -> float:
    """P(an unknown row scores above a known one), with ties counted as half."""
    ordered, unknown = known.sort().values, unknown.contiguous()
    twice_below = torch.searchsorted(ordered, unknown) + torch.searchsorted(
        ordered, unknown, right=True
    )
    return int(twice_below.sum()) / (2 * len(known) * len(unknown))
