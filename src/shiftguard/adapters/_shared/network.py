"""A fork of the model, as a function of the one vector θ of the parameters that are trained."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from shiftguard.adapters._shared.batch_norm import BatchStatistics
from shiftguard.core import Inputs, Signals, widen
from shiftguard.errors import ShiftguardError, UnsoundError, require
from shiftguard.models import Need, TappedModel

Scope = Literal["norms", "lower-norms", "backbone", "all"]

_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NORM_NAME = re.compile(r"(Layer|RMS|Rms|Group)Norm")  # those that models define themselves


def trained_layers(
    model: TappedModel, scope: Scope, patterns: Sequence[str] | None, method: str
) -> list[str]:
    """The paths of the layers whose own parameters are trained."""
    layers = {
        path: layer
        for path, layer in model.module.named_modules()
        if any(x.is_floating_point() for x in layer.parameters(recurse=False))
    }
    if scope in ("norms", "lower-norms"):
        paths = [path for path, layer in layers.items() if _is_norm(layer)]
    else:
        if scope == "backbone" and not model.head:
            model.softmax_head(method)  # it would train a head that it cannot find
        site = model.site if model.site and model.site.is_linear else None
        spared = site.path if site and (scope == "backbone" or model.probe) else None
        paths = [path for path in layers if path != spared]
    if not paths:
        what = "normalisation layers" if "norms" in scope else "layers before the head"
        raise UnsoundError(f"{method} trains a model's {what}, and this one has none. Use neo.")
    if patterns is not None:
        chosen = [x for x in paths if any(fnmatchcase(f"{x}.", f"{y}.*") for y in patterns)]
        require(
            chosen,
            f"{method}: layers={patterns!r} matches no layer that it trains, such as {paths[:3]}.",
        )
        return chosen
    if scope != "lower-norms":
        return paths
    below_last_stage = [path for path in paths if "layer4" not in path.split(".")]
    if 0 < len(below_last_stage) < len(paths):
        return below_last_stage
    return paths[: max(1, 3 * len(paths) // 4)]


def _is_norm(layer: nn.Module) -> bool:
    return isinstance(layer, _NORMS) or bool(_NORM_NAME.search(type(layer).__name__))


class Network:
    """Holds no state of the stream: θ is handed in, and every other weight is the source's."""

    def __init__(self, model: TappedModel, layers: Sequence[str], method: str) -> None:
        self.model = model.fork()
        self.statistics = BatchStatistics(self.model, method)
        chosen = set(layers)
        self.trained: dict[str, Tensor] = {}  # the source's values, by name
        self._slots: dict[int, list[tuple[nn.Module, str]]] = {}  # tied weights have several
        for path, layer in self.model.module.named_modules():
            for name, value in layer.named_parameters(recurse=False):
                if path in chosen and value.is_floating_point():
                    if id(value) not in self._slots:
                        self.trained[f"{path}.{name}".lstrip(".")] = value
                    self._slots.setdefault(id(value), []).append((layer, name))
        convolutions = sum(isinstance(x, nn.Conv2d) for x in self.model.module.modules())
        self.channels_last = convolutions >= 4 and model.example is not None  # which is faster
        if self.channels_last and model.example is not None:
            try:
                self(model.example, None, prior=1)
            except ShiftguardError:  # a `.view` in the model rules it out
                self.channels_last = False

    def source_weights(self) -> Tensor:
        """θ₀, in float32 or wider."""
        return torch.cat([widen(value.detach()).flatten() for value in self.trained.values()])

    def named(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of a vector that is laid out like θ, by parameter name."""
        parts = vector.split([value.numel() for value in self.trained.values()])
        return {
            name: part.view_as(value)
            for (name, value), part in zip(self.trained.items(), parts, strict=True)
        }

    def __call__(
        self, inputs: Inputs, weights: Tensor | None, prior: float, needs: Collection[Need] = ()
    ) -> Signals:
        """The signals at θ, or at θ₀ for None, with a graph if θ asks for one."""
        inputs = inputs.to(self.model.device, self.model.dtype)
        if self.channels_last and inputs.are_images:
            inputs = inputs.with_main(inputs.main.contiguous(memory_format=torch.channels_last))
        with torch.set_grad_enabled(weights is not None and weights.requires_grad):
            try:
                self.statistics.use(prior)
                self._install(self.trained if weights is None else self.named(weights))
                return self.model(inputs, needs)
            finally:
                self._install(self.trained)  # so that no old θ is kept alive

    def _install(self, values: dict[str, Tensor]) -> None:
        for name, source in self.trained.items():
            value = values[name].to(source.dtype)
            for layer, attribute in self._slots[id(source)]:
                layer._parameters[attribute] = value  # type: ignore[assignment]
