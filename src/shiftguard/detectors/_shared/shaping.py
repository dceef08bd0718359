"""Ways to reshape a feature vector, shared by ReAct, ASH, SCALE and FOLD."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from shiftguard.core import Reference

_PERCENTILE_VALUES = 2**23
MAX_EXPONENT = 40.0  # exp(σ_all / σ_top) must not overflow the logits


def feature_percentile(data: Reference, percentile: float) -> Tensor:
    """One number, over all entries of all rows, or of a sample with eight million entries."""
    features = data.sample(_PERCENTILE_VALUES // data.first.features.shape[1]).signals().features
    return features.new_tensor(np.percentile(features.cpu().numpy(), percentile))


def kept_count(width: int, percentile: float) -> int:
    return max(1, width - round(width * percentile / 100))


def sharpening(features: Tensor, top_sum: Tensor) -> Tensor:
    """σ_all / σ_top, as a column."""
    return (features.sum(1, keepdim=True) / top_sum.clamp_min(1e-30)).clamp_max(MAX_EXPONENT)


def ash(features: Tensor, percentile: float, variant: Literal["p", "b", "s"]) -> Tensor:
    """Keeps the entries above the percentile: as they are, made equal, or scaled up."""
    count = kept_count(features.shape[1], percentile)
    top, where = features.topk(count, sorted=False)
    if variant == "b":
        top = (features.sum(1, keepdim=True) / count).expand_as(top)
    elif variant == "s":
        top = top * sharpening(features, top.sum(1, keepdim=True)).exp()
    return torch.zeros_like(features).scatter(1, where, top)
