"""Per-row gradients of a layer's weights, from one backward pass for the whole batch.

A Linear or Conv2d layer computes o_l = Θ a_l at each position l. With δ_l = ∂f/∂o_l, one row's
gradient is Σ_l δ_l a_lᵀ. Rows do not interact in eval mode, so differentiating the batch's sum
gives each row its own δ.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shiftguard.core import Column, Ragged, Signals, widen
from shiftguard.errors import UnsoundError
from shiftguard.models import Need, Run

Aggregation = Literal["max", "sum", "vector"]


@dataclass(frozen=True)
class LayerGradients(Need):
    gradients = True
    uses_logits = True
    layers: tuple[str, ...]
    aggregation: Aggregation

    def recorded_layers(self) -> tuple[str, ...]:
        return self.layers

    def read(self, run: Run) -> Mapping[str, Column]:
        calls = [(path, call) for path in self.layers for call in run.calls.get(path, ())]
        if unused := set(self.layers) - {path for path, _ in calls}:
            raise UnsoundError(f"The model never calls {min(unused)!r}. Choose another layer.")
        with torch.enable_grad():
            logits = run.signals.z
            if self.aggregation == "vector":
                scalars = logits.sum(0).unbind()
            else:
                scalars = ((logits.max(1).values if self.aggregation == "max" else logits).sum(),)
        outputs = [call.output for _, call in calls]
        slopes = [
            torch.autograd.grad(scalar, outputs, retain_graph=True, materialize_grads=True)
            for scalar in scalars
        ]
        extras = {}
        for path in self.layers:
            layer = run.model.module.get_submodule(path)
            own = [at for at, (called, _) in enumerate(calls) if called == path]
            inputs = torch.cat([_inputs(layer, calls[at][1].input.detach()) for at in own], 1)
            deltas = torch.stack(
                [torch.cat([_deltas(layer, x[at]) for at in own], 1) for x in slopes], 2
            )
            if inputs.shape[:2] != deltas.shape[:2] or len(inputs) != len(logits):
                raise UnsoundError(f"{path!r} mixes rows or pads by itself. Choose another layer.")
            extras[f"{path} inputs"] = Ragged.from_padded(widen(inputs))
            extras[f"{path} {self.aggregation}"] = Ragged.from_padded(widen(deltas))
        return extras

    def of(self, signals: Signals) -> Tensor:
        """[rows, scalars, parameters]"""
        per_layer = [
            torch.einsum(
                "nlsgo,nlgi->nsgoi",
                signals.ragged(f"{path} {self.aggregation}").padded(),
                signals.ragged(f"{path} inputs").padded(),
            ).flatten(2)
            for path in self.layers
        ]
        return torch.cat(per_layer, 2)


def _inputs(layer: Any, values: Tensor) -> Tensor:
    """a, as [rows, positions, groups, inputs], with a 1 for the bias."""
    if isinstance(layer, nn.Conv2d):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        padded = F.pad(values, layer._reversed_padding_repeated_twice, mode)
        patches = F.unfold(padded, layer.kernel_size, layer.dilation, 0, layer.stride)
        values = patches.mT.unflatten(2, (layer.groups, -1))
    else:
        values = values.reshape(len(values), -1, 1, layer.in_features)
    return values if layer.bias is None else F.pad(values, (0, 1), value=1)


def _deltas(layer: Any, slope: Tensor) -> Tensor:
    """δ, as [rows, positions, groups, outputs]."""
    if isinstance(layer, nn.Conv2d):
        return torch.unflatten(slope.flatten(2).mT, 2, (layer.groups, -1))
    return slope.reshape(len(slope), -1, 1, layer.out_features)
