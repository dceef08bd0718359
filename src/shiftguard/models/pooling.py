"""How an encoder's token states become one vector."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import widen
from shiftguard.parts import Part


class Pooling(Part, tag="pooling"):
    mode: Literal["pooler", "cls", "mean", "max", "last"]
    normalise: bool = False

    def forward(self, output: Any, mask: Tensor | None) -> Tensor:
        if self.mode == "pooler" and getattr(output, "pooler_output", None) is not None:
            return widen(output.pooler_output.flatten(1))
        states = widen(output.last_hidden_state)  # [rows, tokens, width]
        real = torch.ones_like(states[..., :1]) if mask is None else mask[..., None].to(states)
        if self.mode == "mean":
            pooled = (states * real).sum(1) / real.sum(1)
        elif self.mode == "max":
            pooled = states.masked_fill(real == 0, -torch.inf).amax(1)
        elif self.mode == "last":
            pooled = states.take_along_dim(real.cumsum(1).argmax(1, keepdim=True), dim=1)[:, 0]
        else:
            pooled = states[:, 0]
        return F.normalize(pooled, dim=1) if self.normalise else pooled
