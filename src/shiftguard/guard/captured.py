"""The step as a CUDA graph, for the few sizes of batch that keep coming."""

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.core.transfers import on_the_host
from shiftguard.errors import ShiftguardError, require, root_cause
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.step import Columns, step
from shiftguard.models import TappedModel
from shiftguard.models.accelerate import graphs, passes
from shiftguard.models.accelerate.accelerator import is_hurried
from shiftguard.models.accelerate.cuda_graph import HostReads, Replay
from shiftguard.models.tracing import same_columns

DEVICES = ("cuda",)
_CALLS = 3  # of one size, before it is captured
_MOST_GRAPHS = 4  # each keeps the memory of one pass


class _Steps:
    def __init__(self, model: TappedModel) -> None:
        self.model, self.lock = model, threading.Lock()  # a graph has its tensors' addresses
        self.pads: dict[tuple[str, int], bool] = {}  # whether so many rows may be padded
        self.calls: Counter[tuple[str, int]] = Counter()
        self.replays: dict[tuple[str, int], Replay | None] = {}


# A graph has the addresses of the fitted tensors, so it goes when they do.
_steps: WeakKeyDictionary[Fitted, _Steps] = WeakKeyDictionary()


def replayed(model: TappedModel, fitted: Fitted, inputs: Inputs) -> Columns | None:
    """The columns of `step` on the host, or None if this batch is to run eagerly."""
    if model.device.type not in DEVICES or not model.accelerate:
        _steps.pop(fitted, None)  # graphs must not hold the memory of a device that it has left
        return None
    layout = passes.layout(inputs)
    # Texts are grouped by their lengths, on the host.
    if layout is None or any(x is not None for x in (inputs.mask, inputs.encoder, inputs.tiles)):
        return None
    steps, key = _steps.setdefault(fitted, _Steps(model)), (layout, _padded(len(inputs)))
    if steps.model.module is not model.module or steps.model.probe is not model.probe:
        _steps.pop(fitted, None)  # parts move in place, so the old addresses are void
        return None
    with steps.lock:
        if key not in steps.replays and len(steps.replays) < _MOST_GRAPHS:
            steps.calls[key] += 1
            if steps.calls[key] >= _CALLS or is_hurried():
                steps.replays[key] = _checked(model, fitted, inputs.to(model.device))
    replay, size = steps.replays.get(key), (layout, len(inputs))
    if replay is None or steps.pads.get(size) is False:
        return None
    found: Columns = replay(passes.tensors_of(inputs), on_the_host)
    if size == key or size in steps.pads:
        return found
    expected = on_the_host(step(model, fitted, inputs)[1])
    if expected["judged"].all():
        steps.pads[size] = _alike(found, expected, model.dtype)
    return expected


def is_captured(fitted: Fitted) -> bool:
    return fitted in _steps and any(list(_steps[fitted].replays.values()))


def _padded(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


def _alike(padded: Columns, plain: Columns, dtype: torch.dtype) -> bool:
    """A model's code may depend on the size of its batch, or on the other rows."""
    names = [name for name in ("logits", "score") if name in plain][:1]
    rounding = torch.float16 if dtype == torch.float32 else dtype  # convolutions use TF32
    return same_columns({x: padded[x] for x in names}, {x: plain[x] for x in names}, rounding)


def _checked(model: TappedModel, fitted: Fitted, inputs: Inputs) -> Replay | None:
    """It is captured on zeros, and must then give the eager step's columns for these rows."""

    def function(tensors: Sequence[Tensor]) -> Columns:
        return step(model, fitted, passes.with_tensors(inputs, tensors))[1]

    tensors = passes.tensors_of(inputs)
    try:
        graphs.require_no_hooks(model.module)
        portable = all(need.portable for need in fitted.needs(model))
        require(portable and not model.rows_interact, "its detector or its rows need more passes")
        function(tensors)  # what is worked out only once may wait for the device
        with HostReads() as reads:
            function(tensors)
        require(not reads.found, f"it waits for the device, in {sorted(set(reads.found))}")
        replay = Replay(function, tensors, _padded(len(inputs)))
        found = replay(tensors, on_the_host)
        expected = on_the_host({k: x[: len(inputs)] for k, x in function(replay.inputs).items()})
        require(same_columns(found, expected, model.dtype), "the graph gives other answers")
    except (ShiftguardError, RuntimeError) as error:
        logging.getLogger("shiftguard").info("No CUDA graph, since %s.", root_cause(error))
        return None
    return replay
