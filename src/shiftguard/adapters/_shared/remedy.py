"""Adapters that learn a correction from the first rows of a shift, and then freeze."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from shiftguard.adapters._shared.correction import Correction, Corrector
from shiftguard.adapters._shared.forked import ForkAdapter
from shiftguard.adapters._shared.pieces import STEP, joined, own_needs
from shiftguard.adapters.base import Feed
from shiftguard.core import Inputs, Signals
from shiftguard.models import Need, TappedModel
from shiftguard.parts import Count, fitted, streaming

Choose = Callable[[Signals], Tensor]  # from answers to a mask of the rows to learn from
_FAR_TOO_LARGE = 10


class CorrectingAdapter(ForkAdapter):
    """It ends in a fixed correction, which is folded into the model and can be exported."""

    largest: float | None = fitted()  # value among the in-distribution inputs

    def bind(self, model: TappedModel) -> None:
        self.use(Corrector(model))

    def use(self, network: Corrector) -> None:
        """Takes the fork to run, which other adapters may share, or raises an `UnsoundError`."""
        self.network = network

    def runs_source(self, feed: Feed) -> bool:
        return self.reads_source or len(own_needs(feed)) < len(feed.needs)

    def measured(self, batches: Iterable[Inputs]) -> Iterator[Inputs]:
        """Passes the in-distribution inputs on, and notes their range."""
        for inputs in batches:
            if inputs.main.is_floating_point():
                self.largest = max(self.largest or 0, float(inputs.main.abs().max()))
            yield inputs

    def screen(self, feed: Feed) -> None:
        """Bars blank images and rows in the wrong units, one of which would outweigh all others."""
        if feed.inputs.main.is_floating_point():
            low, high = feed.inputs.main.flatten(1).aminmax(dim=1)
            limit = _FAR_TOO_LARGE * (self.largest or torch.inf)
            blank = (low == high) & feed.inputs.are_images
            sound = (~blank & (high.maximum(-low) < limit)).cpu()
            feed.learnable = sound if feed.learnable is None else sound & feed.learnable.cpu()

    @property
    def final(self) -> Correction | None:
        """The correction, if there is one and it no longer changes."""
        raise NotImplementedError

    def traced(self, feed: Feed) -> Signals:
        """The answers under `final`, as pure tensor code."""
        assert self.final is not None
        signals = self.network(feed.inputs, self.final, own_needs(feed))
        others = feed.source.extras if self.runs_source(feed) else {}
        return replace(signals, extras={**others, **signals.extras})


class Remedy(CorrectingAdapter):
    """It keeps no row, and a call costs in proportion to its own rows, whatever the batch size."""

    needs_held_out: ClassVar[bool] = True
    suits_any_mix: ClassVar[bool] = False  # of classes
    trains: ClassVar[bool] = False  # in the pass that answers, and so cannot learn on the side

    rows: Count = 64

    seen: int = streaming(0)  # the rows that it has learnt from
    correction: Correction = streaming(Correction())

    def start(self, below: Correction) -> None:
        """Starts afresh, on top of other remedies' correction."""
        self.reset()
        self.correction = below

    @property
    def has_learnt(self) -> bool:
        return self.seen >= self.rows

    @property
    def revision(self) -> int | None:
        return self.steps + 1 if self.frozen or self.has_learnt else None

    @property
    def actions(self) -> list[str]:
        state = "and is frozen" if self.revision else "so far"
        return [f"{self.name} has learnt from {self.seen:,} rows, {state}."] if self.seen else []

    @property
    def final(self) -> Correction | None:
        return self.correction if self.revision and not self.correction.is_empty else None

    def forward(self, feed: Feed) -> Signals:
        needs = own_needs(feed)
        if self.revision:
            self.network.fold(self.correction, len(feed.inputs))
            return self.network(feed.inputs, self.correction, needs)
        self.steps += 1
        self.screen(feed)
        steps = torch.arange(len(feed.inputs)).split(STEP)
        pieces = [self._piece(feed, rows, needs) for rows in steps]
        return joined(feed, pieces, steps)

    def _piece(self, feed: Feed, rows: Tensor, needs: Collection[Need]) -> Signals:
        piece = feed.piece(rows)
        if self.has_learnt:
            return self.network(piece.inputs, self.correction, needs)
        return self.take(piece.inputs, self.correction, piece.may_learn, needs)

    def take(
        self, inputs: Inputs, standing: Correction, choose: Choose, needs: Collection[Need]
    ) -> Signals:
        """Answers a few rows with the `standing` correction, and learns from the chosen ones."""
        signals = self.network(inputs, standing, needs)
        if (chosen := choose(signals)).any():
            self.learn(inputs[chosen])
            self.seen += int(chosen.sum())
        return signals

    def learn(self, inputs: Inputs) -> None:
        """Brings `correction` up to date with these rows, which `seen` does not count yet."""
        raise NotImplementedError
