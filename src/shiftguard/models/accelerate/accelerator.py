"""Moving a model's passes to ONNX Runtime once that pays, and only if the answers stay the same."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from shiftguard.core import Inputs
from shiftguard.core.background import Background
from shiftguard.errors import root_cause
from shiftguard.models.accelerate import graphs, passes
from shiftguard.models.accelerate.engine import Engine
from shiftguard.models.accelerate.shipping import weights_of
from shiftguard.models.runner import Need, Run, Runner
from shiftguard.models.tracing import same_columns

# Seconds of eager passes, after which a graph is taken from the cache, or else built.
LOAD_AFTER, BUILD_AFTER = 1.0, 5.0
_MOST_ENGINES, _MOST_KINDS = 2, 16
CHECKS = 2  # for each size of batch
_RACES, _SLOWER = 3, 1.25

log = logging.getLogger("shiftguard")
_hurried = ContextVar("hurried", default=False)


@contextmanager
def hurry() -> Iterator[None]:
    """A pass in this block starts its engine at once, and waits for it."""
    token = _hurried.set(True)
    try:
        yield
    finally:
        _hurried.reset(token)


def is_hurried() -> bool:
    return _hurried.get()


@dataclass(eq=False)
class _Kind:
    """The passes that one graph serves."""

    seconds: float = 0.0  # that they have taken eagerly
    due: float = 0.0  # when to try for an engine next
    has_failed: bool = False
    starter: Background | None = None
    engine: Engine | None = None
    checks: Counter[Any] = field(default_factory=Counter)
    ratios: list[float] = field(default_factory=list)  # of the engine's time to the eager one

    def give_up(self, reason: str) -> None:
        self.engine, self.has_failed = None, True
        log.info("The model stays in PyTorch, since %s.", reason)


class Accelerator:
    """The first batches of each size take both ways, and get the eager answer.

    Args:
        like: The module whose structure is converted, if not the one that is run.
    """

    def __init__(self, like: nn.Module | None = None) -> None:
        self.like = like
        self._kinds: dict[tuple[str, frozenset[str]], _Kind] = {}
        self._lock, self._process = threading.Lock(), os.getpid()

    def __reduce__(self) -> Any:
        return Accelerator, (self.like,)

    @property
    def is_on(self) -> bool:
        return any(kind.engine for kind in list(self._kinds.values()))

    @property
    def has_failed(self) -> bool:
        return any(kind.has_failed for kind in list(self._kinds.values()))

    def __call__(
        self, model: Runner, inputs: Inputs, needs: Collection[Need], eager: Callable[[], Run]
    ) -> Run:
        kind = self._kind(inputs, needs) if self._process == os.getpid() else None  # not in a fork
        if kind is None:
            return eager()
        if (engine := kind.engine) is None:
            start, run = time.thread_time(), eager()  # waiting for a busy machine does not count
            kind.seconds += time.thread_time() - start
            self._start(kind, run, needs)
            return run
        start = time.perf_counter()
        try:
            fast = passes.as_run(model, inputs, needs, engine(passes.tensors_of(inputs)))
        except Exception as error:  # the runtime's errors share no base class
            run = eager()  # which names the cause, if the inputs are at fault
            kind.give_up(f"ONNX Runtime failed: {root_cause(error)}")
            return run
        size = engine.size_class(passes.sizes_of(inputs))
        if kind.checks[size] >= CHECKS:
            return fast
        middle, run = time.perf_counter(), eager()
        kind.ratios.append((middle - start) / (time.perf_counter() - middle))
        expected = passes.shown(run, needs)
        if all(x.isfinite().all() for x in expected.values()):
            kind.checks[size] += 1
            if not same_columns(passes.shown(fast, needs), expected, model.dtype):
                kind.give_up("ONNX Runtime gives other answers")
            elif len(kind.ratios) >= _RACES and min(kind.ratios) > _SLOWER:
                kind.give_up("ONNX Runtime is slower")
        return run

    def _kind(self, inputs: Inputs, needs: Collection[Need]) -> _Kind | None:
        """An engine that shows more than is wanted will do."""
        layout, names = passes.layout(inputs), passes.layer_names(needs)
        if layout is None:
            return None
        with self._lock:
            for (own, shows), kind in self._kinds.items():
                if (kind.engine or kind.starter) and own == layout and names <= shows:
                    return kind
            if len(self._kinds) < _MOST_KINDS:
                self._kinds.setdefault((layout, names), _Kind(due=LOAD_AFTER))
            return self._kinds.get((layout, names))

    def _start(self, kind: _Kind, run: Run, needs: Collection[Need]) -> None:
        hurried = is_hurried()
        if hurried and (starter := kind.starter):
            starter.join()
        with self._lock:
            due = (hurried or kind.seconds >= kind.due) and not kind.has_failed
            taken = sum(bool(x.engine or x.starter) for x in self._kinds.values())
            if not due or kind.starter or kind.engine or taken >= _MOST_ENGINES:
                return
            job, weights = passes.Pass(run, needs, self.like), weights_of(run.model.module)
            arguments = (kind, job, weights, hurried or kind.seconds >= BUILD_AFTER)
            kind.starter = starter = Background(target=_load, args=arguments, daemon=True)
            starter.start()
        if hurried:
            starter.join()


def _load(kind: _Kind, job: passes.Pass, weights: dict[str, Tensor], may_build: bool) -> None:
    try:
        graphs.require_convertible(job.network)
        graph = graphs.cached(job) or (graphs.built(job) if may_build else None)
        kind.engine, kind.due = Engine(graph, weights) if graph else None, BUILD_AFTER
    except Exception as error:  # of the runtime, or of pickling any object of the user's
        kind.give_up(root_cause(error))
    finally:
        kind.starter = None
