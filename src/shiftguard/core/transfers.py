"""Reading from a device, which stalls it each time."""

from collections.abc import Mapping

import torch
from torch import Tensor


def on_the_host(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of all, in one transfer."""
    found = {name: x.clone() for name, x in columns.items() if x.is_cpu}
    return found | in_one_copy({name: x for name, x in columns.items() if not x.is_cpu})


def in_one_copy(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not columns:
        return {}
    parts = [x.contiguous().view(-1).view(torch.uint8) for x in columns.values()]
    pieces = torch.cat(parts).cpu().split([len(part) for part in parts])
    return {
        name: piece.clone().view(x.dtype).view(x.shape)
        for (name, x), piece in zip(columns.items(), pieces, strict=True)
    }
