"""A function of tensors, replayed as a CUDA graph: one launch in place of hundreds."""

import gc
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Function = Callable[[Sequence[Tensor]], dict[str, Tensor]]

_WARM_UPS = 3
_WAITING = {
    *("item", "tolist", "numpy", "cpu", "equal", "allclose", "tensor", "new_tensor"),
    *("__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "unique", "bincount", "masked_select", "argwhere", "unique_consecutive"),
    *("__contains__", "is_nonzero", "linalg_inv", "linalg_solve", "linalg_cholesky"),
    *("linalg_eigh", "linalg_svd", "linalg_svdvals", "linalg_pinv", "inverse", "svd"),
}
_capturing = threading.Lock()  # torch allows one capture at a time in a process


class HostReads(TorchFunctionMode):
    """Lists the calls that would wait for the device. A graph cannot hold one, and a failed capture
    can leave CUDA unusable, so they are looked for first."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        indices = index if isinstance(index, tuple) else (index,)
        masks = any(isinstance(x, list) or getattr(x, "dtype", None) == torch.bool for x in indices)
        devices = {x.device for x in (*args, *indices, result) if isinstance(x, Tensor) and x.ndim}
        uploads = name in ("as_tensor", "asarray") and not any(map(torch.is_tensor, args))
        searches = name == "where" and isinstance(result, tuple)
        if name in _WAITING or masks or uploads or searches or len(devices) > 1:
            self.found.append(name)
        return result


def captured(run: Callable[[], dict[str, Tensor]]) -> tuple[Callable[[], None], dict[str, Tensor]]:
    """What replays `run`, and the tensors that it then writes. Only this needs a GPU."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with _capturing, torch.cuda.stream(side):  # a failed capture would not leave this stream
        for _ in range(_WARM_UPS):
            run()
        gc.collect()  # to free an old graph during a capture is an error
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = run()
    torch.cuda.current_stream().wait_stream(side)
    return graph.replay, outputs


class Replay:
    """Takes up to `rows` rows, which must not affect each other."""

    def __init__(self, function: Function, like: Sequence[Tensor], rows: int) -> None:
        self.inputs, self._lock = [x.new_zeros(rows, *x.shape[1:]) for x in like], threading.Lock()
        with torch.cuda.device_of(like[0]):
            self._replay, self._outputs = captured(lambda: function(self.inputs))

    def __call__(self, tensors: Sequence[Tensor], read: Callable[[Any], Any]) -> Any:
        """`read` must copy the outputs, since the next call overwrites them."""
        rows = len(tensors[0])
        with self._lock, torch.cuda.device_of(self.inputs[0]):
            for place, values in zip(self.inputs, tensors, strict=True):
                place[:rows].copy_(values, non_blocking=True)
            self._replay()
            return read({name: x[:rows] for name, x in self._outputs.items()})
