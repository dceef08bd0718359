"""SURGEON."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.adapters._shared.forked import Seed
from shiftguard.adapters._shared.network import Scope
from shiftguard.adapters._shared.optimisers import Optimiser
from shiftguard.adapters._shared.terms import (
    confidence_weight,
    cross_entropy,
    entropy,
    is_confident,
)
from shiftguard.adapters._shared.views import Views
from shiftguard.adapters.base import Feed
from shiftguard.adapters.gradient import GradientAdapter, Selection
from shiftguard.core import Signals
from shiftguard.models import TappedModel
from shiftguard.parts import Count, NonNegative

_SAMPLE = 4096


class Surgeon(GradientAdapter):
    """SURGEON: trains every layer, and trades time for memory by pruning stored activations.

    Ma et al., "SURGEON: Memory-Adaptive Fully Test-Time Adaptation via Dynamic Activation
    Sparsity", arXiv 2503.20354.

        L = mean over {H < E} of exp(E − H)·H + c·K·mean CE(p, p of an augmented view)
        I = RMS(a layer's gradient)·ln(the size of all inputs / the size of its input)

    For its weight's gradient, a Linear or Conv2d layer stores only the largest share I / max I of
    its input, and a mask of one byte for each value. The cut is estimated from 4,096 values.

    It also takes `GradientAdapter`'s `lr`, `momentum`, `layers`, `reset_every`, `prior` and
    `min_rows`.

    Args:
        optimiser: Default "adam".
        trains: Default "all".
        entropy_limit: E, as a share of ln K. Default 0.4.
        consistency: c, for images. Default 0.01.
        probe_rows: The rows of each batch that I is measured on. Default 10.
        seed: Of its random draws. The global generator is never used. Default 0.

    Raises:
        UnsoundError: As `GradientAdapter` does.
    """

    name = "surgeon"
    optimiser: Optimiser | None = "adam"
    trains: Scope = "all"
    entropy_limit: NonNegative = 0.4
    consistency: NonNegative = 0.01
    probe_rows: Count = 10
    seed: Seed = 0

    def bind(self, model: TappedModel) -> None:
        super().bind(model)
        self.views = Views.of(model)
        self.pruning = Pruning()
        for path, layer in self.network.model.module.named_modules():
            name = f"{path}.weight".lstrip(".")
            if isinstance(layer, nn.Linear | nn.Conv2d) and name in self.network.trained:
                layer.forward = partial(self.pruning.call, name, layer, layer.forward)  # type: ignore[method-assign]

    def default_lr(self, rows: int) -> float:
        return 1e-5 * min(1, rows / 64)

    def forward(self, feed: Feed) -> Signals:
        if not self.frozen:
            self._weigh_layers(feed)
        return super().forward(feed)

    def _weigh_layers(self, feed: Feed) -> None:
        rows = torch.arange(len(feed.inputs))
        rows = rows if feed.learnable is None else rows[feed.learnable.cpu()]
        self.pruning.shares, self.pruning.sizes = {}, {}
        if not len(rows):
            return
        sample = (
            rows[self.random(self.seed).permutation(len(rows))[: self.probe_rows]].sort().values
        )
        inputs = replace(feed.inputs, keep_output=False)[sample]
        weights = self.current_weights().requires_grad_()
        gradient = self.gradient(lambda: entropy(self.run(inputs, weights).z).mean(), weights)
        slopes, total = self.network.named(gradient), sum(self.pruning.sizes.values())
        importance = {
            name: float(slopes[name].square().mean().sqrt()) * math.log(total / size)
            for name, size in self.pruning.sizes.items()
        }
        if gradient.isfinite().all() and (most := max(importance.values(), default=0)) > 0:
            self.pruning.shares = {name: value / most for name, value in importance.items()}

    def loss(self, selection: Selection) -> Tensor:
        logits = selection.traced().z
        sure = is_confident(logits, self.entropy_limit)
        emphasis = sure * confidence_weight(logits, self.entropy_limit) / sure.sum().clamp_min(1)
        loss = (emphasis * entropy(logits)).sum()
        if self.consistency and selection.batch.are_images:
            view = selection.viewed(lambda x: self.views.jittered(x, self.random(self.seed)))
            loss = loss + self.consistency * self.classes * cross_entropy(logits, view).mean()
        return loss


_PLAIN = (nn.Linear.forward, nn.Conv2d.forward)


class Pruning:
    """Runs layers exactly, and thins out the input that each saves for the backward pass."""

    def __init__(self) -> None:
        self.shares: dict[str, float] = {}  # of each layer's input that is kept
        self.sizes: dict[str, int] = {}

    def call(self, name: str, layer: Any, forward: Callable[[Tensor], Any], values: Tensor) -> Any:
        self.sizes[name] = self.sizes.get(name, 0) + values.numel()
        share, weight = self.shares.get(name, 1), layer.weight.untyped_storage().data_ptr()
        if share == 1 or type(layer).forward not in _PLAIN:
            return forward(values)  # a subclass may save more than its input and its weight

        def pack(saved: Tensor) -> Any:
            if saved.untyped_storage().data_ptr() == weight:
                return saved
            sizes = saved.abs()
            kept = sizes > _quantile(sizes.flatten(), 1 - share)
            return kept, saved[kept]

        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            return forward(values)


def _quantile(values: Tensor, share: float) -> Tensor:
    """From a sample, if there are many: sorting them all would cost more than the layer."""
    if len(values) > _SAMPLE:
        # A prime stride, which no channel count or image width is likely to share.
        values = values[torch.arange(_SAMPLE, device=values.device) * 1_000_003 % len(values)]
    return values.kthvalue(max(1, round(share * len(values)))).values


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    kept, values = packed
    dense: Tensor = values.new_zeros(kept.shape).masked_scatter_(kept, values)
    return dense
