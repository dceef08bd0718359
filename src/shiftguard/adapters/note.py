"""NOTE."""

import math
from functools import partial
from typing import Any, Literal

import torch
from numpy.random import Generator
from torch import Tensor

from shiftguard.adapters._shared.batch_norm import channel_moments
from shiftguard.adapters._shared.forked import Seed
from shiftguard.adapters._shared.optimisers import Optimiser
from shiftguard.adapters._shared.terms import entropy
from shiftguard.adapters.base import Feed, State
from shiftguard.adapters.gradient import GradientAdapter
from shiftguard.core import Inputs, Signals, widen
from shiftguard.errors import UnsoundError
from shiftguard.models import TappedModel
from shiftguard.parts import Count, Fraction, NonNegative, streaming


def _shrink(values: Tensor, by: Tensor) -> Tensor:
    return values - values.clamp(-by, by)


class Note(GradientAdapter):
    """NOTE: adapts BatchNorm from a class-balanced reservoir, for sorted streams and single rows.

    Gong et al., "NOTE: Robust Continual Test-time Adaptation Against Temporal Correlation", arXiv
    2208.05117.

    Rows are answered with running statistics (m, v), so they do not affect each other. The
    reservoir refreshes those, and takes a step on its mean entropy. It holds inputs, so a saved
    stream contains them. Instance-aware normalisation moves (m, v) towards a row's own moments over
    its L positions:

        m' = m + shrink(m_row − m, k·√(v / L))      v' = v + shrink(v_row − v, k·v·√(2 / (L − 1)))

    The paper trains its source model with that normalisation. On other models it costs accuracy on
    clean data.

    It also takes `GradientAdapter`'s `lr`, `momentum`, `trains`, `layers`, `reset_every` and
    `min_rows`.

    Args:
        prior: Always 1: the statistics of a batch are never used.
        optimiser: Default "adam".
        capacity: The size of the reservoir, and the rows between two updates. Default 64.
        tolerance: k; None switches instance awareness off. Default 4.
        refresh: The momentum of the running statistics. Default 0.01.
        seed: Of its random draws. The global generator is never used. Default 0.

    Raises:
        UnsoundError: The model has no BatchNorm layer with stored statistics, or as
            `GradientAdapter` does.
    """

    name = "note"
    prior: Literal[1] = 1
    optimiser: Optimiser | None = "adam"
    capacity: Count = 64
    tolerance: NonNegative | None = 4.0
    refresh: Fraction = 0.01
    seed: Seed = 0

    running: State = streaming({})  # [2, channels] for each layer: m and v
    reservoir: Tensor | None = streaming()  # [capacity, ...]
    labels: tuple[int, ...] = streaming(())  # of the rows in the reservoir
    seen: Tensor | None = streaming()  # [classes]: how often each was predicted

    def bind(self, model: TappedModel) -> None:
        if all(layer.running_var is None for layer in model.batch_norms):
            raise UnsoundError(
                "note replaces the stored statistics of BatchNorm layers, and this model has none. "
                "For single rows or sorted streams, use sar."
            )
        super().bind(model)
        self.refreshed: State | None = None  # collects the statistics during an update
        for path, layer in self.network.model.module.named_modules():
            if layer in self.network.statistics.source:
                layer.register_forward_pre_hook(partial(self._renormalise, path))

    def default_lr(self, rows: int) -> float:
        return 1e-4

    def forward(self, feed: Feed) -> Signals:
        signals = self.run(feed.inputs, self.weights)
        if not self.frozen:
            random, rows = self.random(self.seed), feed.may_learn(signals).nonzero()[:, 0]
            for row, label in zip(rows.tolist(), signals.z[rows].argmax(1).tolist(), strict=True):
                if self._remember(feed.inputs.main[row], label, random) % self.capacity == 0:
                    self._update(feed.inputs)
            self.count_step()
        return signals

    def _remember(self, row: Tensor, label: int, random: Generator) -> int:
        """Offers a row to the reservoir, and returns how many have been offered."""
        if self.reservoir is None or self.seen is None or self.reservoir.shape[1:] != row.shape:
            device = self.network.model.device
            self.reservoir = row.new_zeros((self.capacity, *row.shape), device=device)
            self.labels, self.seen = (), torch.zeros(self.classes, dtype=torch.long)
        self.seen[label] += 1
        sizes = {kind: self.labels.count(kind) for kind in set(self.labels)}
        slots = [len(self.labels)]
        if len(self.labels) == self.capacity:
            largest = max(sizes.values())
            if sizes.get(label, 0) < largest:
                slots = [at for at, kind in enumerate(self.labels) if sizes[kind] == largest]
            else:
                lucky = random.random() < largest / int(self.seen[label])
                slots = [at for at, kind in enumerate(self.labels) if lucky and kind == label]
        if slots:
            slot = slots[random.integers(len(slots))]
            self.reservoir[slot] = row
            self.labels = (*self.labels[:slot], label, *self.labels[slot + 1 :])
        return int(self.seen.sum())

    def _update(self, like: Inputs) -> None:
        assert self.reservoir is not None
        inputs = like[torch.zeros(self.capacity, dtype=torch.long)].with_main(self.reservoir)
        # Keeping the output keeps the batch in one piece, which its statistics need.
        whole = Inputs(inputs.args, inputs.kwargs, keep_output=True)
        weights, self.refreshed = self.current_weights().requires_grad_(), {}
        try:
            gradient = self.gradient(lambda: entropy(self.run(whole, weights).z).mean(), weights)
            if all(moments.isfinite().all() for moments in self.refreshed.values()):
                self.running = self.refreshed
                self.step(gradient, self.capacity)
        finally:
            self.refreshed = None

    def _renormalise(self, path: str, layer: Any, args: tuple[Tensor]) -> Tensor:
        """Changes a layer's input so that its stored statistics give the result of ours."""
        values = widen(args[0]).reshape(*args[0].shape[:2], -1)
        stored = torch.stack(self.network.statistics.source[layer]).to(values.dtype)
        moments = self.running.get(path, stored).to(values.dtype)
        if self.refreshed is not None:
            batch = torch.stack(channel_moments(values))
            self.refreshed[path], moments = moments.lerp(batch.detach(), self.refresh), batch
        (mean, variance), positions = moments[..., None], values.shape[2]
        if self.tolerance is not None and positions > 1:
            own_mean, spread = values.mean(2, keepdim=True), variance + layer.eps
            own_variance = (values - own_mean).square().sum(2, keepdim=True) / (positions - 1)
            mean = mean + _shrink(own_mean - mean, self.tolerance * (spread / positions).sqrt())
            doubt = self.tolerance * spread * math.sqrt(2 / (positions - 1))
            variance = (variance + _shrink(own_variance - variance, doubt)).relu()
        scale = ((stored[1, :, None] + layer.eps) / (variance + layer.eps)).sqrt()
        changed = torch.addcmul(stored[0, :, None] - mean * scale, values, scale)
        return changed.reshape_as(args[0]).to(args[0].dtype)
