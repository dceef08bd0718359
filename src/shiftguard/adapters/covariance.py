"""Covariance alignment."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.adapters._shared.correction import Alignment, Correction, Corrector
from shiftguard.adapters._shared.pieces import STEP
from shiftguard.adapters._shared.remedy import Remedy
from shiftguard.adapters.base import Normal
from shiftguard.core import Inputs, widen
from shiftguard.errors import UnsoundError
from shiftguard.parts import Count, Share, fitted, streaming

_BLOCK = 32  # channels; larger blocks gain little, and take much longer to solve
_RIDGE = 0.05
_GAP_LEFT = 0.25  # at most, between the means, in deviations
_POSITIONS = 1024  # of a row's, at most, enter the moments


class Covariance(Remedy):
    """Aligns the channels' means and covariances before the lower BatchNorm layers.

    It is CORAL (Sun et al., "Return of Frustratingly Easy Domain Adaptation", arXiv 1511.05547),
    layer after layer, with an image's positions as samples and blocks of 32 channels:

        x' = x + strength·(Σ_source^½ Σ_stream^−½ (x − μ_stream) + μ_source − x)

    The map is merged into the convolution before the layer. Where that cannot be done, as after a
    depthwise one, or without in-distribution data, each channel is aligned by itself. It assumes
    the usual mix of classes.

    Args:
        rows: It freezes after so many. Default 48.
        strength: By default 0.5, and 0.3 from 100 classes on, which differ in finer detail. It
            is raised for a layer whose means would stay more than a quarter of a deviation off.
        depth: The share of the BatchNorm layers, from the first. Default 0.7.

    Raises:
        UnsoundError: The model has no BatchNorm layer.
    """

    name = "covariance"
    needs_held_out = False
    rows: Count = 48
    strength: Share | None = None
    depth: Share = 0.7

    convolutions: list[str | None] = fitted()
    means: list[Tensor] = fitted()  # [blocks, channels, 1], in the units of the layer's statistics
    roots: list[Tensor] = fitted()  # [blocks, channels, channels]: Σ_source^½

    moments: list[Tensor | None] | None = streaming()
    maps: list[Tensor | None] | None = streaming()  # [blocks, channels, channels + 1]

    def use(self, network: Corrector) -> None:
        if not network.norms:
            raise UnsoundError(
                f"{self.name} aligns what enters BatchNorm layers, and this model has none. Use "
                "auto or burst."
            )
        super().use(network)
        if self.means is None:
            self.convolutions = [None] * max(1, int(self.depth * len(network.norms)))
            self.means = [0 * self._units(at)[0] for at in range(len(self.convolutions))]
            self.roots = [mean + (1 + _RIDGE) ** 0.5 for mean in self.means]

    @property
    def input_rows(self) -> int:
        return 128

    def fit(self, normal: Normal) -> None:
        paths = self.network.norms[: len(self.convolutions)]
        self.convolutions = list(map(self._mixable, paths))
        totals: list[Any] = [0] * len(paths)

        def add(at: int, values: Tensor) -> None:
            totals[at] += len(values) * self._moments(at, values)

        for inputs in self.measured(normal.inputs):
            for rows in torch.arange(len(inputs)).split(4 * STEP):
                self._run(inputs[rows], Correction(), add)
        # A layer that the model never calls has no moments, and is left as it is.
        solved = [_solved(x / x[0, -1, -1], 0.5) if torch.is_tensor(x) else None for x in totals]
        self.means, self.roots = ([x[i] if x else torch.empty(0) for x in solved] for i in (0, 1))

    def learn(self, inputs: Inputs) -> None:
        blank: list[Tensor | None] = [None] * len(self.means)
        moments, maps = list(self.moments or blank), list(self.maps or blank)
        before, after = self.seen, self.seen + len(inputs)
        # Later rows count for more, since the layers below them were better aligned.
        share = 1 - (before / after) ** 2

        def align(at: int, values: Tensor) -> Tensor | None:
            old, new = moments[at], self._moments(at, values)
            moments[at] = new = new if old is None else old.lerp(new, share)
            turn = at * STEP // len(maps)  # single rows each pay for a few layers
            if after >= STEP and (after - turn) // STEP > (before - turn) // STEP:
                maps[at] = self._map(at, new)
            return None if (found := maps[at]) is None else self._mapped(at, values, found)

        self._run(inputs, Correction(self.correction.filter), align)
        self.moments, self.maps = moments, maps
        if after >= self.rows:
            alignments = [self._alignment(at, found) for at, found in enumerate(maps)]
            self.correction = replace(self.correction, alignments=alignments)
            self.moments = self.maps = None

    def _mixable(self, norm: str) -> str | None:
        for path, fed in self.network.source.folds.items():
            if fed == norm and self.network.layers[path].groups == 1:
                return path
        return None

    def _run(self, inputs: Inputs, below: Correction, hook: Callable[[int, Tensor], Any]) -> None:
        def before(at: int, layer: Any, args: tuple[Tensor, ...]) -> Any:
            return hook(at, args[0])

        with ExitStack() as hooks:
            for at, path in enumerate(self.network.norms[: len(self.convolutions)]):
                layer = self.network.layers[path]
                hooks.enter_context(layer.register_forward_pre_hook(partial(before, at)))
            self.network.run_fork(replace(inputs, keep_output=False), below)

    def _units(self, at: int) -> tuple[Tensor, Tensor, float]:
        """The layer's own mean and deviation, as [blocks, channels, 1], and its epsilon."""
        path = self.network.norms[at]
        mean, variance = (
            widen(self.network.original(f"{path}.running_{x}")) for x in ("mean", "var")
        )
        largest, eps = _BLOCK if self.convolutions[at] else 1, self.network.layers[path].eps
        size = next(x for x in range(largest, 0, -1) if len(mean) % x == 0)
        return mean.view(-1, size, 1), (variance + eps).sqrt().view(-1, size, 1), eps

    def _moments(self, at: int, values: Tensor) -> Tensor:
        """The mean of [x, 1]ᵀ[x, 1] for each block."""
        mean, deviation, _ = self._units(at)
        samples = values.movedim(1, -1).flatten(0, -2)
        step = len(samples) // (_POSITIONS * len(values)) | 1  # odd, to move across the columns
        blocks = (samples[::step].T.unflatten(0, mean.shape[:2]) - mean) / deviation
        blocks = F.pad(blocks, (0, 0, 0, 1), value=1)
        return blocks @ blocks.mT / blocks.shape[2]

    def _map(self, at: int, moments: Tensor) -> Tensor:
        """[M, o] of x' = Mx + o."""
        strength = self.strength or (0.3 if self.network.source.logit_count >= 100 else 0.5)
        (usual, deviation, _), (mean, inverse_root) = self._units(at), _solved(moments, -0.5)
        gap = float((mean - self.means[at]).square().mean().sqrt())
        strength = max(strength, 1 - _GAP_LEFT / max(gap, _GAP_LEFT))
        same = torch.eye(mean.shape[1]).to(mean)
        mixing = deviation * same.lerp(self.roots[at] @ inverse_root, strength) / deviation.mT
        old, new = (usual + deviation * x for x in (mean, mean.lerp(self.means[at], strength)))
        return torch.cat([mixing, new - mixing @ old], 2)

    def _mapped(self, at: int, values: Tensor, affine: Tensor) -> Tensor:
        mixing, offset = affine[..., :-1].to(values), affine[..., -1].flatten().to(values)
        if mixing.shape[1] == 1:
            return torch.addcmul(offset, values.movedim(1, -1), mixing.flatten()).movedim(-1, 1)
        return F.conv2d(values, mixing.flatten(0, 1)[..., None, None], offset, groups=len(mixing))

    def _alignment(self, at: int, affine: Tensor | None) -> Alignment:
        mean, deviation, eps = self._units(at)
        if affine is None:
            return Alignment(torch.stack([mean, deviation**2 - eps]).flatten(1))
        mixing, mean = affine[..., :-1], mean - affine[..., -1:]
        if mixing.shape[1] == 1:
            variance = ((deviation / mixing) ** 2 - eps).clamp_min(0)
            return Alignment(torch.stack([mean / mixing, variance]).flatten(1))
        statistics = torch.stack([mean, deviation**2 - eps]).flatten(1)
        return Alignment(statistics, self.convolutions[at], mixing.contiguous())


def _solved(moments: Tensor, power: float) -> tuple[Tensor, Tensor]:
    """Each block's mean, and a power of its covariance."""
    wide = moments.cpu().double()
    mean = wide[:, :-1, -1:]
    variances, axes = torch.linalg.eigh(wide[:, :-1, :-1] - mean @ mean.mT)
    variances = variances.clamp_min(0) + _RIDGE * variances.mean().clamp_min(1e-6)
    return mean.to(moments), (axes * variances[:, None] ** power @ axes.mT).to(moments)
