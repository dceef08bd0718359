"""Waiting for a device and reading from it, which stalls it each time."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def on_default_stream(device: torch.device) -> AbstractContextManager[object]:
    """The threads that read ahead use that stream, and nothing orders it with a caller's own."""
    if device.type != "cuda":
        return nullcontext()
    return torch.cuda.stream(torch.cuda.default_stream(device))


def wait_for_own_stream(device: torch.device) -> None:
    """So that other threads may read what the caller has computed on a stream of its own."""
    if device.type == "cuda":
        current = torch.cuda.current_stream(device)
        if current != torch.cuda.default_stream(device):
            current.synchronize()


def on_the_host(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of all, in one transfer."""
    found = {name: x.clone() for name, x in columns.items() if x.is_cpu}
    return found | in_one_copy({name: x for name, x in columns.items() if not x.is_cpu})


def as_bytes(tensor: Tensor) -> Tensor:
    """A lone value counts as contiguous with any stride, which `view` would refuse."""
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def in_one_copy(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not columns:
        return {}
    parts = [as_bytes(x) for x in columns.values()]
    pieces = torch.cat(parts).cpu().split([len(part) for part in parts])
    return {
        name: piece.clone().view(x.dtype).view(x.shape)
        for (name, x), piece in zip(columns.items(), pieces, strict=True)
    }
