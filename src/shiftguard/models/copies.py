"""Copies of a model that share its weights."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from shiftguard.errors import ShiftguardError, first_line, require


def structural_copy(module: nn.Module) -> nn.Module:
    """New modules around the same storage, in eval mode and without gradients."""
    require(
        not isinstance(module, torch.jit.ScriptModule),
        "A TorchScript model hides its layers. Pass the nn.Module that it was made from.",
    )
    shared: dict[int, Any] = {}
    for tensor in _tensors(module):
        alias = tensor.clone() if tensor.is_inference() else tensor.detach()
        shared[id(tensor)] = (
            nn.Parameter(alias, requires_grad=False) if isinstance(tensor, nn.Parameter) else alias
        )
    try:
        return copy.deepcopy(module, shared).eval()
    except (TypeError, RuntimeError) as error:
        raise ShiftguardError(
            f"The model cannot be copied ({first_line(error)}). Remove that attribute from it."
        ) from error


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters()
    yield from module.buffers()
    for layer in module.modules():
        yield from (value for value in vars(layer).values() if isinstance(value, Tensor))


def fingerprint(module: nn.Module) -> str:
    """A digest of the weights' values, whatever their names and device."""
    digest = xxhash.xxh3_128()
    for tensor in module.state_dict().values():
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
