"""A short burst of gradient steps."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from shiftguard.adapters._shared.correction import Correction, Corrector, without_graph
from shiftguard.adapters._shared.network import trained_layers
from shiftguard.adapters._shared.optimisers import direction, gradient_of
from shiftguard.adapters._shared.pieces import STEP
from shiftguard.adapters._shared.remedy import Choose, Remedy
from shiftguard.adapters._shared.terms import entropy
from shiftguard.adapters.base import Normal, State
from shiftguard.core import Inputs, Signals, widen
from shiftguard.models import Need
from shiftguard.parts import Count, Positive, fitted, streaming

_WINDOW = 56
_FIRST_ROWS = 16  # fewer have no mean to centre on
_FULL_RATE_ROWS = 256


class Burst(Remedy):
    """Trains the lower normalisation layers on a shift's first rows, and freezes.

    The loss is SHOT's information maximisation (Liang et al., "Do We Really Need to Access the
    Source Data?", arXiv 2002.08546), on logits that are centred as NEO's are, and a pull of the
    features' mean to the source's:

        L = mean H(p) − H(mean p) + mean |h̄ − μ_source| / σ_source,    p = softmax(z − z̄ + z̄_source)

    Adam takes a step for each 8 rows. The means are over the latest 56, of which only the new ones
    have a graph. So the pass that answers a row also trains on it, once, and no input is kept.
    BatchNorm keeps its statistics. It assumes the usual mix of classes, and wrecks a stream of one.

    Args:
        rows: It freezes after so many. Default 256; beyond those, the rate falls.
        lr: Adam's rate, as a share of the size of a layer's scales. By default 0.002, and half
            that below 100 classes, where the steps of different rows agree more.

    Raises:
        UnsoundError: The model has no classes that exclude each other, no normalisation layer, or
            no gradient that reaches one.
    """

    name = "burst"
    trains = True
    rows: Count = 256
    lr: Positive | None = None

    mean: Tensor = fitted()  # [width]
    deviation: Tensor = fitted()  # [width]
    logits: Tensor = fitted()  # [classes]: their mean

    window: tuple[Tensor, Tensor] | None = streaming()  # features and logits
    slope: Tensor | None = streaming()  # summed since the last step
    moments: State = streaming({})

    def use(self, network: Corrector) -> None:
        network.source.softmax_classes(self.name)
        self.source: dict[str, Tensor] = {}
        sizes = []
        for path in trained_layers(network.source, "lower-norms", None, self.name):
            own = dict(network.source.module.get_submodule(path).named_parameters(path, False))
            scale = widen(next(iter(own.values())).detach()).square().mean().sqrt()
            self.source |= {name: widen(values.detach()) for name, values in own.items()}
            # Some layers multiply by 1 + scale, and a residual branch may have been switched off.
            sizes += [scale.clamp_min(0.1).expand(x.numel()) for x in own.values()]
        self.sizes = torch.cat(sizes)
        if network.source.head and self.logits is not None:  # a probe may have gained a class
            self.logits = network.source.head(self.mean[None])[0]
        super().use(network)

    def fit(self, normal: Normal) -> None:
        sample = normal.signals.sample(4096)
        features = sample.map(lambda signals: signals.features)
        deviation = features.std(0, correction=0)
        self.mean, self.logits = features.mean(0), sample.map(lambda signals: signals.z).mean(0)
        self.deviation = deviation + 0.1 * deviation.mean() + 1e-12

    def take(
        self, inputs: Inputs, standing: Correction, choose: Choose, needs: Collection[Need]
    ) -> Signals:
        """Answers with its own weights, since that pass is made anyway."""
        present = self.correction.weights or self.source
        weights = torch.cat([values.flatten() for values in present.values()]).requires_grad_()
        with torch.enable_grad():
            trained = replace(self.correction, weights=self._named(weights))
            traced = self.network(inputs, trained, needs)
        answer = without_graph(traced)
        if (chosen := choose(answer)).any():
            with torch.enable_grad():
                self._learn(Signals(traced.features, traced.z)[chosen], weights)
        return answer

    def _learn(self, new: Signals, weights: Tensor) -> None:
        earlier = [Signals(*self.window)] if self.window else []
        window = Signals.concatenate([*earlier, new])[-_WINDOW:]
        self.window = window.features.detach(), window.z.detach()
        before, self.seen = self.seen, self.seen + len(new)
        if len(window) >= _FIRST_ROWS:
            dtype = self.network.source.dtype
            slope = gradient_of(self._loss(window) * len(window), weights, dtype, self.name)
            if slope.square().sum().isfinite():
                self.slope = slope if self.slope is None else self.slope + slope
        if self.slope is not None and self.seen // STEP > before // STEP:
            self.moments, ahead = direction("adam", self.moments, self.slope, momentum=0.9)
            rate = self.lr or (2e-3 if len(self.logits) >= 100 else 1e-3)
            rate *= min(1, _FULL_RATE_ROWS / self.seen)
            moved, self.slope = weights.detach() - rate * self.sizes * ahead, None
            self.correction = replace(self.correction, weights=self._named(moved))
        if self.has_learnt:
            self.window, self.slope, self.moments = None, None, {}

    def _loss(self, window: Signals) -> Tensor:
        logits = window.z - window.z.mean(0) + self.logits
        shares = logits.softmax(1).mean(0)
        distance = ((window.features.mean(0) - self.mean) / self.deviation).abs().mean()
        return entropy(logits).mean() + (shares * (shares + 1e-9).log()).sum() + distance

    def _named(self, weights: Tensor) -> dict[str, Tensor]:
        parts = weights.split([values.numel() for values in self.source.values()])
        return {
            name: x.view_as(self.source[name]) for name, x in zip(self.source, parts, strict=True)
        }
