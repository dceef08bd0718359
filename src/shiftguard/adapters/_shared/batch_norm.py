"""BatchNorm layers that normalise with the statistics of the batch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from shiftguard.core import widen
from shiftguard.errors import UnsoundError
from shiftguard.models import TappedModel


def channel_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel of [rows, channels, ...]."""
    values, axes = widen(values), [0, *range(2, values.ndim)]
    mean = values.mean(axes, keepdim=True)
    return mean.flatten(), (values - mean).square().mean(axes)


class BatchStatistics:
    """Steers the layers of a fork through their buffers, so that subclasses work too."""

    def __init__(self, fork: TappedModel, method: str) -> None:
        self.method = method
        self.prior = 1.0
        self.source = {
            layer: (layer.running_mean, layer.running_var)
            for layer in fork.batch_norms
            if layer.running_mean is not None and layer.running_var is not None
        }
        for layer, stored in self.source.items():
            layer.register_forward_pre_hook(partial(self._mix, *stored))

    def use(self, prior: float) -> None:
        """`prior` is the share of the source's statistics in the next pass."""
        self.prior = prior
        for layer, stored in self.source.items():
            # Without buffers, a layer uses the batch and the model is not run in pieces.
            layer.running_mean, layer.running_var = stored if prior == 1 else (None, None)

    def _mix(self, mean: Tensor, variance: Tensor, layer: _BatchNorm, args: Any) -> None:
        values = args[0]
        if self.prior == 0 and values.numel() == values.shape[1]:
            raise UnsoundError(
                f"{self.method} cannot take the variance of one row. Use larger batches, or leave "
                "min_rows at its default."
            )
        if 0 < self.prior < 1:
            layer.running_mean, layer.running_var = (
                torch.lerp(batch, stored.to(batch), self.prior).to(stored.dtype)
                for batch, stored in zip(
                    channel_moments(values.detach()), (mean, variance), strict=True
                )
            )
