"""What every adapter is."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from shiftguard.core import Head, Inputs, Reference, Signals
from shiftguard.errors import UnsoundError
from shiftguard.models import Need, TappedModel
from shiftguard.parts import Method, Registry, fitted, streaming

State = dict[str, Tensor]
Score = Callable[[Signals], Tensor]


@dataclass(frozen=True)
class Finding:
    """What the stream's drift monitor has made of a batch."""

    ongoing: bool
    position: int  # of the batch's first row in the stream
    seen: Signals | None  # the unadapted rows that it looked at
    score: Score  # by its detector


@dataclass(eq=False)
class Feed:
    """One batch of a stream. Adapters that get the same feed share its unadapted pass."""

    model: TappedModel
    inputs: Inputs
    needs: Collection[Need] = ()
    learnable: Tensor | None = None  # [rows]: those that may enter the state; None allows all
    finding: Finding | None = None

    @cached_property
    def source(self) -> Signals:
        """The unadapted model's signals."""
        with torch.no_grad():
            return self.model(self.inputs, self.needs)

    def may_learn(self, signals: Signals) -> Tensor:
        """A mask of the rows that may enter the state."""
        finite = signals.finite()
        return finite if self.learnable is None else finite & self.learnable.to(finite.device)


@dataclass(frozen=True)
class Normal:
    """The in-distribution data that an adapter is fitted on."""

    signals: Reference
    inputs: Iterable[Inputs]  # the adapter's `input_rows`, in batches
    scores: Tensor | None = None  # of the calibration rows, by the drift monitor's detector


class Adapter(Method):
    """Wraps the tapped model: a batch in, `Signals` out. The guard calls it under a lock."""

    role = "adapter"
    needs_held_out: ClassVar[bool] = False
    follows_drift: ClassVar[bool] = False  # it acts on `Feed.finding`, and needs auto's scores

    frozen: bool = streaming(False)  # answers without changing its state
    steps: int = streaming(0)  # batches that it has learnt from
    has_had_company: bool = streaming(False)  # a batch of several rows has come

    def bind(self, model: TappedModel) -> None:
        """Refuses an unsound model with an UnsoundError, or gets ready to run it.

        It comes before `fit` and the first batch, and again after a load, move or reset, when it
        must pick up whatever state the fields hold.
        """

    def attach(self, model: TappedModel) -> None:
        """Calls `bind`, and notes what that sets: it is built again, and need not be saved."""
        before = self.undeclared()
        self.bind(model)
        new = {name: x for name, x in self.undeclared().items() if before.get(name) != x}
        self._rebuilt = vars(self).get("_rebuilt", {}) | new

    @property
    def input_rows(self) -> int:
        """How many rows `fit` wants as the model's inputs, beside their signals."""
        return 0

    def fit(self, normal: Normal) -> None:
        """Learns what it needs of the in-distribution data."""

    @property
    def reads_source(self) -> bool:
        """Whether the next call runs the unadapted model anyway, for the drift monitor to share."""
        return False

    @property
    def has_baseline(self) -> bool:
        """Whether `calibrate` has made a correction a part of what revision 0 means."""
        return False

    def settle(self) -> None:
        """Called by `calibrate`, once the threshold has been set through the present state."""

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

    @property
    def reads_source(self) -> bool:
        return True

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
