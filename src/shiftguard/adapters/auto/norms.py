"""BatchNorm statistics of the stream, for the lower layers only.

Lower layers carry fog and noise, and upper ones the class. So on a stream of one class these
statistics do little harm, and they undo enough of a shift to show the stream's true class mix.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from shiftguard.adapters._shared.batch_norm import channel_moments
from shiftguard.core import Inputs, Signals, widen
from shiftguard.models import TappedModel

Statistics = list[Tensor]  # [2, channels] for each layer: the mean and the variance
_DEPTH = 0.7
_SOURCE_ROWS = 1  # what the stored statistics count for


class LowerNorms:
    """A fork of the model, as a function of those statistics. Its rows never interact."""

    def __init__(self, model: TappedModel) -> None:
        self.model, self.channels_last = model.fork(), model.twin is not None
        layers = [layer for layer in self.model.batch_norms if layer.running_var is not None]
        self.layers: list[Any] = layers[: max(1, int(_DEPTH * len(layers)))]
        stored: list[Any] = [(layer.running_mean, layer.running_var) for layer in self.layers]
        self.source = [widen(torch.stack(pair)) for pair in stored]

    def __call__(self, inputs: Inputs, statistics: Statistics) -> Signals:
        for layer, values in zip(self.layers, statistics, strict=True):
            layer.running_mean, layer.running_var = values.to(layer.running_mean.dtype)
        inputs = inputs.to(self.model.device, self.model.dtype)
        if self.channels_last and inputs.are_images:
            inputs = inputs.with_main(inputs.main.contiguous(memory_format=torch.channels_last))
        return self.model(inputs)

    def learn(self, inputs: Inputs, statistics: Statistics | None, rows: int) -> Statistics:
        """Adds `inputs` to the statistics of `rows` rows. Each layer sees the corrected output of
        those below it."""
        learnt, counts = list(statistics or self.source), [rows + _SOURCE_ROWS] * len(self.layers)

        def add(at: int, layer: _BatchNorm, args: Any) -> None:
            counts[at] += len(args[0])
            share, new = len(args[0]) / counts[at], torch.stack(channel_moments(args[0]))
            pooled = learnt[at].lerp(new.to(learnt[at]), share)
            pooled[1] += share * (1 - share) * (new[0] - learnt[at][0]).square()
            learnt[at] = pooled
            layer.running_mean, layer.running_var = pooled.to(args[0].dtype)

        with self._before_each_layer(add):
            self(inputs, learnt)
        return learnt

    @contextmanager
    def _before_each_layer(self, hook: Any) -> Iterator[None]:
        hooks = [x.register_forward_pre_hook(partial(hook, at)) for at, x in enumerate(self.layers)]
        try:
            yield
        finally:
            for handle in hooks:
                handle.remove()
