"""Recording what goes in and out of layers, separately for each call and thread."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import Tensor, nn

from shiftguard.errors import ShiftguardError
from shiftguard.models.inputs import Inputs
from shiftguard.signals import Column, Signals

if TYPE_CHECKING:
    from shiftguard.models.tapped import TappedModel


class Call(NamedTuple):
    input: Any  # the layer's first argument
    output: Any


Calls = dict[str, list[Call]]  # by module path, in the order of each layer's first call


@dataclass(frozen=True)
class Run:
    """One pass of the model over a few rows or windows."""

    model: "TappedModel"
    inputs: Inputs
    output: Any
    calls: Calls
    signals: Signals


@dataclass(frozen=True)
class Need:
    """Something that a method wants in `Signals.extras`. Equal needs are gathered once."""

    gradients: ClassVar[bool] = False  # the pass keeps a graph from the recorded layers on
    uses_logits: ClassVar[bool] = False  # so a probe must be fitted before it is gathered

    def recorded_layers(self) -> tuple[str, ...]:
        return ()

    def read(self, run: Run) -> Mapping[str, Column]:
        """Over the windows of a long text, tensors are averaged and ragged columns joined."""
        raise NotImplementedError


@dataclass
class _Recording:
    paths: frozenset[str]
    with_gradients: frozenset[str]
    calls: Calls = field(default_factory=dict)


_current = threading.local()
_installing = threading.Lock()


@contextmanager
def recording(
    module: nn.Module, paths: Iterable[str], with_gradients: Iterable[str] = ()
) -> Iterator[Calls]:
    """Only for our own copy of a model: the hooks stay, and do nothing outside this block."""
    record = _Recording(frozenset(paths), frozenset(with_gradients))
    with _installing:
        for path in record.paths:
            layer = submodule(module, path)
            if not any(getattr(h, "func", None) is _record for h in layer._forward_hooks.values()):
                layer.register_forward_hook(partial(_record, path), with_kwargs=True)
    outer, _current.recording = getattr(_current, "recording", None), record
    try:
        yield record.calls
    finally:
        _current.recording = outer


def _record(
    path: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> Any:
    record: _Recording | None = getattr(_current, "recording", None)
    if record is None or path not in record.paths:
        return None
    if path in record.with_gradients and not output.requires_grad:
        output = output.detach().requires_grad_()
    record.calls.setdefault(path, []).append(Call(next(iter((*args, *kwargs.values()))), output))
    # An in-place activation would overwrite what was recorded.
    return output.clone() if isinstance(output, Tensor) else None


def submodule(module: nn.Module, path: str) -> nn.Module:
    try:
        return module.get_submodule(path)
    except AttributeError:
        last = [name for name, x in module.named_modules() if isinstance(x, nn.Linear | nn.Conv2d)]
        raise ShiftguardError(
            f"The model has no layer {path!r}. Its last layers are {last[-4:]}; "
            "model.named_modules() lists them all."
        ) from None
