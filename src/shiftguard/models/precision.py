"""Casting a model as its own library would."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn


def cast(module: nn.Module, dtype: torch.dtype) -> None:
    """In place. What transformers keeps in float32, lest it overflow or round, stays so."""
    kept = {id(tensor) for tensor in _kept_in_float32(module, dtype)}

    def convert(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor.to(torch.float32 if id(tensor) in kept else dtype)

    module._apply(convert)


def _kept_in_float32(module: nn.Module, dtype: torch.dtype) -> Iterator[Tensor]:
    for layer in module.modules():
        if type(layer).__module__.startswith("transformers."):
            yield from (x for name, x in layer.named_buffers(recurse=False) if "inv_freq" in name)
        names = list(getattr(layer, "_keep_in_fp32_modules_strict", None) or ())
        if dtype == torch.float16:
            names += getattr(layer, "_keep_in_fp32_modules", None) or ()
        if names:
            for path, tensor in (*layer.named_parameters(), *layer.named_buffers()):
                if any(f".{name}." in f".{path}." for name in names):
                    yield tensor
