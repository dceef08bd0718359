"""Copies of a model that share its weights."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from shiftguard.errors import ShiftguardError, first_line

_LARGEST_TABLE = 4096


def structural_copy(module: nn.Module) -> nn.Module:
    """New modules around the same storage, in eval mode and without gradients.

    Small buffers that are not saved are cloned, since a pass may rewrite them, as LongRoPE's does.
    """
    shared: dict[int, Any] = {}
    tables = {id(x) for x in _unsaved_buffers(module) if x.numel() <= _LARGEST_TABLE}
    for tensor in _tensors(module):
        alias = tensor.detach()
        alias = alias.clone() if tensor.is_inference() or id(tensor) in tables else alias
        shared[id(tensor)] = (
            nn.Parameter(alias, requires_grad=False) if isinstance(tensor, nn.Parameter) else alias
        )
    try:
        return copy.deepcopy(module, shared).eval()
    except (TypeError, RuntimeError) as error:
        raise ShiftguardError(
            f"The model cannot be copied ({first_line(error)}). Remove that attribute from it."
        ) from error


def _unsaved_buffers(module: nn.Module) -> Iterator[Tensor]:
    for layer in module.modules():
        for name in getattr(layer, "_non_persistent_buffers_set", ()):
            if (buffer := layer._buffers.get(name)) is not None:
                yield buffer


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters()
    yield from module.buffers()
    for layer in module.modules():
        yield from (value for value in vars(layer).values() if isinstance(value, Tensor))


def fingerprint(module: nn.Module) -> str:
    """A digest of the weights' values in their order, whatever their names and device."""
    digest = xxhash.xxh3_128()
    for data in stored(module.state_dict()):
        digest.update(data)
    return digest.hexdigest()


def stored(value: Any) -> Iterator[memoryview]:
    """The bytes of each tensor. Quantised ones lie in tuples, packed objects or subclasses."""
    if isinstance(value, torch.ScriptObject):
        yield from stored(value.__getstate__())
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from stored(item)
    elif hasattr(value, "__tensor_flatten__"):
        yield from stored([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor):
        plain = value.dequantize() if value.is_quantized else value.to_dense()
        yield plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
