"""All that changes as rows pass: one drift monitor, and the adapter's state."""

import copy
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from shiftguard.adapters.base import Adapter, Feed, Finding
from shiftguard.core import Inputs, Signals
from shiftguard.drift.monitor import DriftMonitor
from shiftguard.drift.projection import SCORE
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.step import observe
from shiftguard.models import TappedModel
from shiftguard.parts import Part


class Stream(Part, tag="stream"):
    """It serves one batch at a time, so its caller holds a lock."""

    monitor: DriftMonitor | None
    adapter: Adapter | None
    calibrated_revision: int | None = 0  # of the adapter, when the threshold was set

    def __post_init__(self) -> None:
        self._bound_to: TappedModel | None = None

    @classmethod
    def start(cls, fitted: Fitted, adapter: Adapter | None) -> Self:
        return cls(DriftMonitor.on(fitted.drift) if fitted.drift else None, adapter)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bound_to": None}

    def bind(self, model: TappedModel, inputs: Inputs) -> None:
        """Gets model and adapter ready, before the first batch and after a load, move or reset."""
        if self._bound_to is not model:
            model.trace(inputs)
            if self.adapter:
                self.adapter.attach(model)
            self._bound_to = model

    def reset(self) -> None:
        self._bound_to = None
        for part in filter(None, (self.monitor, self.adapter)):
            part.reset()
        if self.calibrated_revision != 0:  # the state that the threshold was set for is gone
            self.calibrated_revision = None

    @property
    def revision(self) -> int | None:
        return self.adapter.revision if self.adapter else 0

    @property
    def keeps_promise(self) -> bool:
        """Whether rows are answered by the function that the threshold was set for."""
        return self.revision is not None and self.revision == self.calibrated_revision

    @property
    def is_unadapted(self) -> bool:
        """Whether the threshold was set for the unadapted model."""
        return self.calibrated_revision == 0 and not (self.adapter and self.adapter.has_baseline)

    def at_start(self) -> "Stream":
        """A copy that has seen no row. It keeps an adapter that the threshold was set through."""
        stream = self.restarted()
        if self.adapter and self.keeps_promise and self.calibrated_revision != 0:
            stream.adapter = copy.deepcopy(self.adapter)
            stream.calibrated_revision = self.calibrated_revision
        return stream

    def adapt(self, fitted: Fitted, feed: Feed, rows: int) -> tuple[Signals, Tensor]:
        """The adapted signals, and which rows are drifted. `rows` counts unusable ones too."""
        drifted = self._watch_source(fitted, feed, rows) if self.monitor else torch.tensor(False)
        return self.adapted(feed), drifted

    def adapted(self, feed: Feed) -> Signals:
        assert self.adapter is not None
        signals: Signals = self.adapter(feed)
        lacking = feed.source.extras if feed.needs and self.adapter.runs_source(feed) else {}
        return replace(signals, extras={**lacking, **signals.extras})

    def _watch_source(self, fitted: Fitted, feed: Feed, rows: int) -> Tensor:
        """The monitor watches the unadapted model, or a cure would look like the drift's end."""
        assert self.monitor is not None and self.adapter is not None
        position, seen = self.monitor.rows, feed
        if not self.adapter.runs_source(feed):
            every = self.adapter.watched_every
            sample = torch.arange(len(feed.inputs))[-position % every :: every]
            seen = Feed(feed.model, replace(feed.inputs, keep_output=False)[sample], feed.needs)
        source, flagged = seen.source if len(seen.inputs) else None, None
        observed = observe(fitted, source, seen.inputs) if source else torch.empty(0, 0)
        if source and fitted.threshold and not fitted.drift_detector and self.is_unadapted:
            flagged = fitted.threshold(fitted.taught(observed[:, SCORE], source), source)[1]
        digests = seen.inputs.digests() if source else torch.empty(0)
        patient = self.adapter.follows_drift and seen is not feed
        drifted = self.monitor.update(observed, rows, digests, flagged, patient)
        if self.adapter.follows_drift:
            kind = self.monitor.kind if self.monitor.ongoing else None
            usable = source and source[source.finite()]
            feed.finding = Finding(kind, position, usable, fitted.watcher)
        return drifted if seen is feed else torch.tensor(self.monitor.void_since is not None)
