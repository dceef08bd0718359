"""The peak size of the tensors that a piece of code makes, on any device.

A process's resident size cannot tell adapters apart, since one reuses what another has freed.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class MemoryMeter(TorchDispatchMode):
    """Counts a tensor made inside `with meter:` until it is freed. It can be entered again."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.held = 0
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:  # which would be a view, or a write in place
                self.held += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def _release(self, size: int) -> None:
        self.held -= size


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    dense = (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided)
    return {storage.data_ptr(): storage for storage in (x.untyped_storage() for x in dense)}
