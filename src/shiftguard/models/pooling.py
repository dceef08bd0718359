"""How an encoder's token states become one vector."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shiftguard.core import widen
from shiftguard.errors import require
from shiftguard.parts import Part

Mode = Literal["pooler", "projection", "cls", "mean", "mean-sqrt", "weighted-mean", "max", "last"]
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish")


class Dense(Part, tag="dense"):
    weight: Tensor
    bias: Tensor | None
    activation: str  # one of ACTIVATIONS
    residual: Tensor | None = None  # the matrix of a connection around the layer

    def forward(self, vectors: Tensor) -> Tensor:
        require(self.activation in ACTIVATIONS, f"{self.activation!r} is no known activation.")
        bias = None if self.bias is None else self.bias.to(vectors)
        result: Tensor = getattr(nn, self.activation)()(
            F.linear(vectors, self.weight.to(vectors), bias)
        )
        return result if self.residual is None else result + vectors @ self.residual.to(vectors).T


class LayerNorm(Part, tag="layer-norm"):
    weight: Tensor
    bias: Tensor

    def forward(self, vectors: Tensor) -> Tensor:
        weight, bias = self.weight.to(vectors), self.bias.to(vectors)
        return F.layer_norm(vectors, weight.shape, weight, bias)


class Normalise(Part, tag="normalise"):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=1)


class Pooling(Part, tag="pooling"):
    """Its fields apply in this order: `skip`, `mode`, `steps`, `normalise`, `width`."""

    mode: Mode | list[Mode]  # several are joined end to end
    normalise: bool = False
    steps: tuple[Dense | LayerNorm | Normalise, ...] = ()
    width: int | None = None  # the dimensions to keep
    skip: int = 0  # tokens at the start, of a prompt that is not pooled
    class_token: bool = True  # where "pooler" finds no pooled output, it takes this or the mean

    def forward(self, output: Any, mask: Tensor | None) -> Tensor:
        modes = [self.mode] if isinstance(self.mode, str) else self.mode
        pooled = torch.cat([self._pooled(mode, output, mask) for mode in modes], 1)
        for step in self.steps:
            pooled = step(pooled)
        pooled = F.normalize(pooled, dim=1) if self.normalise else pooled
        return pooled if self.width is None else pooled[:, : self.width]

    def _pooled(self, mode: Mode, output: Any, mask: Tensor | None) -> Tensor:
        if mode == "projection":
            return widen(next(x for name, x in output.items() if name.endswith("_embeds")))
        if mode == "pooler" and getattr(output, "pooler_output", None) is not None:
            return widen(output.pooler_output.flatten(1))
        states = widen(output[0] if isinstance(output, tuple) else output.last_hidden_state)
        if states.ndim == 4:  # a feature map, and not [rows, tokens, width]
            return states.mean((2, 3))
        if mode == "pooler":
            mode = "cls" if self.class_token else "mean"
        real = torch.ones_like(states[..., :1]) if mask is None else mask[..., None].to(states)
        position = real.cumsum(1)  # from 1, on either side of the padding
        real = real * (position > self.skip) if self.skip else real
        if mode == "max":
            return states.masked_fill(real == 0, -torch.inf).amax(1)
        if mode in ("cls", "last"):
            index = (real if mode == "cls" else position).argmax(1, keepdim=True)
            # take_along_dim would fix the sizes of a graph.
            return states.gather(1, index.expand(-1, -1, states.shape[2]))[:, 0]
        weights = real * position if mode == "weighted-mean" else real
        total = weights.sum(1).clamp_min(1e-9) if self.skip else weights.sum(1)
        return (states * weights).sum(1) / (total.sqrt() if mode == "mean-sqrt" else total)
