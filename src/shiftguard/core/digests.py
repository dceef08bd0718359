"""A digest of nested values, by which work is recognised as already done."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor


def digest(*values: Any) -> str:
    """Equal for equal tensors, parts, dataclasses and containers, in any process."""
    state = xxhash.xxh3_128()
    for part in _parts(values):
        state.update(len(part).to_bytes(8))
        state.update(part)
    return state.hexdigest()


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray):
        tensor = torch.as_tensor(value).detach().cpu()
        yield f"{tensor.dtype} {tensor.shape}".encode()
        yield tensor.flatten().contiguous().view(torch.uint8).numpy().data
    elif isinstance(value, bytes):
        yield b"bytes"
        yield value
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        yield from _parts((type(value).__qualname__, fields))
    elif isinstance(value, Mapping | list | tuple):
        yield f"{len(value)} items".encode()
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _parts(item)
    else:
        yield ascii(value).encode()
