"""A pass's ONNX graph: from the cache, or else from a process of its own.

The exporter patches torch for the whole process while it traces, which would break the models of
other threads. It also takes seconds, in which the guard goes on answering.
"""

import atexit
import json
import os
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.core import files
from shiftguard.core.background import waiting
from shiftguard.core.digests import digest
from shiftguard.errors import ShiftguardError, require
from shiftguard.models.accelerate import shipping
from shiftguard.models.accelerate.passes import Pass, layer_names, layout

_KEPT = 64
_MOST_BYTES = 2**30  # of the weights, which an engine holds a second time


def cache_folder() -> Path:
    return files.cache_folder() / "graphs"


def require_convertible(module: nn.Module) -> None:
    weights = {x.data_ptr(): x.nbytes for x in shipping.weights_of(module).values()}
    require(sum(weights.values()) <= _MOST_BYTES, "its weights take more than 1 GB")
    require_no_hooks(module)


def require_no_hooks(module: nn.Module) -> None:
    for layer in module.modules():
        hooks = (*layer._forward_hooks.values(), *layer._forward_pre_hooks.values())
        require(all(map(_is_known, hooks)), "it has hooks, which a graph would not call")


def _is_known(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in shipping.LIBRARIES


def cached(job: Pass) -> bytes | None:
    """Its graph, if that is at hand. It holds no weight and no row."""
    return named(path.name) if (path := _place(job)) else None


def named(name: str) -> bytes | None:
    with suppress(OSError):
        return _read(cache_folder() / name)
    return None


def built(job: Pass) -> bytes:
    """Takes some seconds.

    Raises:
        ShiftguardError: The pass does not convert.
    """
    with tempfile.TemporaryDirectory() as spare:
        kept = _writable(_place(job))
        target = kept or Path(spare, "graph")
        with _converter(job, target, PIPE) as run:
            if not kept:  # no later job would gain from its going on
                atexit.register(run.kill)
            try:
                with waiting():
                    said = run.communicate()[1].decode(errors="replace")
            finally:
                run.kill()
                atexit.unregister(run.kill)
        graph = _read(target) if run.returncode == 0 else None
        require(graph, said.strip().rpartition("\n")[2] or "the converter was stopped")
        assert graph is not None
        return graph


def ordered(job: Pass) -> str:
    """The name that its graph will have in the cache. It does not wait for the conversion."""
    target = _writable(_place(job))
    require(target, "its graph cannot be cached")
    assert target is not None
    if not (named(target.name) or shipping.is_under_way(target)):
        threading.Thread(target=_converter(job, target, DEVNULL).wait, daemon=True).start()
    return target.name


def _converter(job: Pass, target: Path, errors: int) -> "Popen[bytes]":
    require(not getattr(sys, "frozen", False), "a frozen program cannot start Python")
    command = [sys.executable, "-P", "-m", f"{__package__}.conversion", str(target)]
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile() as given:  # which it can still read after this process has ended
        given.write(shipping.packed(job))
        given.seek(0)
        shipping.marker_of(target).touch()
        return Popen(command, stdin=given, stdout=DEVNULL, stderr=errors, env=settings)


def _read(path: Path) -> bytes | None:
    content = shipping.unsealed(path.read_bytes())
    if content and content.startswith(shipping.FAILED):
        raise ShiftguardError(content.removeprefix(shipping.FAILED).decode())
    return content


def _writable(path: Path | None) -> Path | None:
    with suppress(OSError):
        if path:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT]:
                old.unlink()
            return path if os.access(path.parent, os.W_OK) else None
    return None


def own_version() -> int:
    """Of the code that a graph holds, which may be edited in place."""
    return max(x.stat().st_mtime_ns for x in Path(__file__).parents[1].rglob("*.py"))


def _place(job: Pass) -> Path | None:
    """None for a model with code of the user's own, which may have changed in any way."""
    try:
        layers = json.dumps(job.network, default=_described)
    except (TypeError, ValueError, RecursionError):
        return None
    versions = [
        getattr(sys.modules.get(x), "__version__", None)
        for x in shipping.LIBRARIES
        if f'"{x}.' in layers
    ]
    wanted = sorted(layer_names(job.needs)), layout(job.example)
    return cache_folder() / digest(layers, versions, own_version(), job.about, wanted)


def _described(value: Any) -> Any:
    """For JSON: all of a module that decides what it computes, but the values of its weights."""
    if isinstance(value, nn.Module):
        own = {**value._parameters, **value._buffers}.items()
        shapes = {k: str(x.shape) for k, x in own if x is not None and x.is_floating_point()}
        fields = vars(value) | {"_parameters": None, "_buffers": dict(own) | shapes}
        hooks = {
            k: list(x.values())
            for k, x in fields.items()
            if "hooks" in k and isinstance(x, Mapping)
        }
        return [type(value), fields | hooks]
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        if not _is_known(value):
            raise TypeError
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, MethodType):
        return value.__func__
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, Tensor | Enum | torch.dtype | torch.device | range | slice):
        return digest(value)
    return [type(value), vars(value)]
