"""Inner layers, pooled in the model's own pass. They still see the textures that the last drops."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.core import Column, Inputs, widen
from shiftguard.errors import require
from shiftguard.models.tapped import Need, Run, TappedModel

PREFIX = "pooled "  # of a column's name, before the block's path
_DEPTHS = (0.25, 0.5, 0.75)
_LEAST_BLOCKS = 3


@dataclass(frozen=True)
class Pooled(Need):
    """The mean over the positions of a block's output."""

    portable = True
    path: str
    width: int
    optional: bool = False  # before a pass, nobody knows what the block returns

    def pooled_layers(self) -> tuple[str, ...]:
        return (self.path,)

    def pool(self, output: Any, inputs: Inputs) -> Tensor:
        states = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(states, Tensor) and states.ndim in (3, 4):
            if states.ndim == 4 and states.shape[1] == self.width:
                return widen(states.mean((2, 3)))
            if states.shape[-1] == self.width:
                return widen(states.flatten(1, -2).mean(1))
        return torch.empty(0)

    def read(self, run: Run) -> Mapping[str, Column]:
        pooled = run.pooled.get((self, self.path))
        if pooled is not None and pooled.shape == (run.inputs.main.shape[0], self.width):
            return {PREFIX + self.path: pooled}
        require(
            self.optional,
            f"The detector reads the block {self.path!r}, which gives no feature map for these "
            "inputs. Pass inputs like those that the guard was fitted on.",
        )
        return {}


def inner_layers(model: TappedModel) -> tuple[Pooled, ...]:
    """The blocks at a quarter, half and three quarters of the model's depth."""
    module = model.module.get_submodule(model.entry)
    blocks = list(_blocks(module, model.entry and f"{model.entry}.", _size(module) / 2))
    if len(blocks) < _LEAST_BLOCKS:
        return ()
    return tuple(dict.fromkeys(blocks[round(depth * len(blocks)) - 1] for depth in _DEPTHS))


def _blocks(parent: nn.Module, prefix: str, largest: float) -> Iterator[Pooled]:
    """The outermost modules of several layers that are stacked in a list."""
    stacks = isinstance(parent, nn.Sequential | nn.ModuleList)
    for name, child in parent.named_children():
        if stacks and _can_be_read(child) and 0 < _size(child) <= largest:
            width = next(len(x) for x in [*child.parameters()][::-1] if x.ndim)
            yield Pooled(prefix + name, width, optional=True)
        else:
            yield from _blocks(child, f"{prefix}{name}.", largest)


def _can_be_read(block: nn.Module) -> bool:
    """A list is never called, a script takes no hook, and some attention puts the rows second."""
    rows_first = all(getattr(layer, "batch_first", True) for layer in block.modules())
    is_tapped = not isinstance(block, nn.ModuleList | torch.jit.ScriptModule)
    return is_tapped and rows_first and bool([*block.children()])


def _size(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters() if x.ndim)
