"""What every adapter is."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from shiftguard.detectors import Reference
from shiftguard.errors import UnsoundError
from shiftguard.models import Head, Inputs, Need, TappedModel
from shiftguard.parts import Method, Registry, fitted, streaming
from shiftguard.signals import Signals

State = dict[str, Tensor]


@dataclass(eq=False)
class Feed:
    """One batch of a stream. Adapters that get the same feed share its unadapted pass."""

    model: TappedModel
    inputs: Inputs
    needs: Collection[Need] = ()
    learnable: Tensor | None = None  # [rows]: those that may enter the state; None allows all

    @cached_property
    def source(self) -> Signals:
        """The unadapted model's signals."""
        with torch.no_grad():
            return self.model(self.inputs, self.needs)

    @property
    def has_source(self) -> bool:
        return "source" in vars(self)

    def may_learn(self, signals: Signals) -> Tensor:
        finite = signals.finite()
        return finite if self.learnable is None else finite & self.learnable.to(finite.device)


@dataclass(frozen=True)
class Normal:
    """The data that the guard is fitted on."""

    signals: Reference
    inputs: Callable[[], Iterator[Inputs]]  # reads it again, in batches
    calibration: Reference | None = None  # normal rows that no method is fitted on


class Adapter(Method):
    """Wraps the tapped model: a batch in, `Signals` out. The guard calls it under a lock."""

    needs_held_out: ClassVar[bool] = False

    frozen: bool = streaming(False)  # answers without changing its state
    steps: int = streaming(0)  # batches that it has learnt from
    has_had_company: bool = streaming(False)  # a batch of several rows has come

    def bind(self, model: TappedModel) -> None:
        """Refuses an unsound model with an UnsoundError, or gets ready to run it.

        It comes before `fit` and the first batch, and again after a load, move or reset, when it
        must pick up whatever state the fields hold.
        """

    def fit(self, normal: Normal) -> None:
        pass

    def forward(self, feed: Feed) -> Signals:
        raise NotImplementedError

    def is_lone_row(self, rows: int) -> bool:
        """For methods that compare rows. A stream that starts with a single row is refused; one
        that is left over later is not, since that would lose the verdicts before it."""
        self.has_had_company |= rows > 1
        if not self.has_had_company:
            raise UnsoundError(
                f"{self.name} compares the rows of a batch, and got a single row. Pass larger "
                "batches, or use neo, t3a or sar."
            )
        return rows < 2

    @property
    def revision(self) -> int | None:
        """Names the fixed function of a row that the next answers follow: 0 is the unadapted
        model. None if there is no such function, since it learns or rows affect each other."""
        return self.steps + 1 if self.frozen else None


class HeadAdapter(Adapter):
    """Touches only what comes after the features, as a pure step from state to state."""

    head: Head = fitted()
    state: State | None = streaming()

    def bind(self, model: TappedModel) -> None:
        self.head = model.softmax_head(self.name)

    def initial_state(self) -> State:
        return {}

    def learn(self, state: State, signals: Signals, rows: Tensor) -> State:
        """The state after the rows of a mask. The other rows may hold NaN."""
        return state

    def answer(self, state: State, signals: Signals) -> Signals:
        raise NotImplementedError

    def step(self, state: State, signals: Signals, rows: Tensor) -> tuple[State, Signals]:
        state = state if self.frozen else self.learn(state, signals, rows)
        return state, self.answer(state, signals)

    def forward(self, feed: Feed) -> Signals:
        state = self.initial_state() if self.state is None else self.state
        self.state, signals = self.step(state, feed.source, feed.may_learn(feed.source))
        self.steps += not self.frozen
        return signals


registry = Registry(Adapter)
