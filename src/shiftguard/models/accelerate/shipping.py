"""Sending a model to another process, with the shapes of its weights and not their values."""

import hashlib
import io
import pickle
import site
import sys
import sysconfig
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import cloudpickle
import torch
from torch import Tensor, nn

FAILED = b"Not converted: "
MOST_SECONDS = 600  # for a conversion, which may outlive the job that started it
# The code of these is known by its version, so that a graph of theirs can be kept.
LIBRARIES = ("torch", "torchvision", "timm", "transformers", "peft", "shiftguard")
_registry = threading.Lock()


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Under each of their names. Whole numbers, such as positions, count as part of the code."""
    named = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    return {name: x for name, x in named if x.is_floating_point() and x.numel()}


def packed(module: nn.Module) -> bytes:
    """The user's own code goes by value, since importing a script would run it again."""
    weights = {id(x) for x in weights_of(module).values()}

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if id(value) in weights:
                return id(value), tuple(value.shape), value.dtype, isinstance(value, nn.Parameter)
            return None

    with _registry, ExitStack() as registered:
        for own in set(filter(_is_users, list(sys.modules.values()))):
            cloudpickle.register_pickle_by_value(own)
            registered.callback(cloudpickle.unregister_pickle_by_value, own)
        Packer(file := io.BytesIO()).dump(module)
    return file.getvalue()


def unpacked(file: IO[bytes]) -> Any:
    weights: dict[int, Tensor] = {}

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, saved: Any) -> Tensor:
            key, shape, dtype, is_parameter = saved
            blank = torch.empty(shape, dtype=dtype)  # never written, so it takes no memory
            return weights.setdefault(key, nn.Parameter(blank, False) if is_parameter else blank)

    return Unpacker(file).load()


def sealed(content: bytes) -> bytes:
    return hashlib.sha256(content).digest() + content


def unsealed(saved: bytes) -> bytes | None:
    """None for a damaged file."""
    content = saved[hashlib.sha256().digest_size :]
    return content if sealed(content) == saved else None


def marker_of(target: Path) -> Path:
    """It stands beside a graph that is being converted."""
    return target.with_suffix(".begun")


def is_under_way(target: Path) -> bool:
    with suppress(OSError):
        return time.time() - marker_of(target).stat().st_mtime < MOST_SECONDS
    return False


def _is_users(module: Any) -> bool:
    if type(module) is not ModuleType or sys.modules.get(module.__name__) is not module:
        return False
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    file, package = vars(module).get("__file__"), module.__name__.partition(".")[0]
    known = (*LIBRARIES, "cloudpickle", "numpy")  # which may be installed anywhere
    return bool(file and not file.startswith(installed) and package not in known)
