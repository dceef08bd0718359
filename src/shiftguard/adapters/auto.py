"""Adaptation that is safe to leave on.

It changes nothing until the drift monitor's alarm. It then tries the stream's BatchNorm
statistics against the unadapted model, keeps the one that the model finds more familiar, and
re-centres as far as the class mix allows. It starts afresh when the shift changes, and stops when
it ends.
"""

from dataclasses import replace

import torch
from torch import Tensor

from shiftguard.adapters.auto_centring import Usual
from shiftguard.adapters.auto_episode import Episode, Remedy, Route
from shiftguard.adapters.auto_norms import LowerNorms
from shiftguard.adapters.base import Feed, Normal
from shiftguard.adapters.forked import ForkAdapter
from shiftguard.adapters.nctta import Nctta
from shiftguard.adapters.sampling import sampled
from shiftguard.calibration.drift import DriftMonitor
from shiftguard.calibration.lookout import Lookout
from shiftguard.detectors import AutoDetector
from shiftguard.detectors.watching import lookout_for, monitor_for
from shiftguard.errors import require
from shiftguard.models import TappedModel
from shiftguard.parts import fitted, streaming
from shiftguard.signals import Signals

_NORMAL_ROWS = 10


class AutoAdapter(ForkAdapter):
    name = "auto"
    needs_held_out = True
    escalate: bool = False  # to NCTTA, while the stream's classes are balanced

    detector: AutoDetector = fitted()
    normal_scores: tuple[float, float] = fitted()  # their lower quartile and 95th percentile
    lookout: Lookout = fitted()
    drift: DriftMonitor | None = fitted()
    usual: Usual = fitted()
    escalation: Nctta | None = fitted()
    baseline: Remedy = fitted(Remedy())  # what the threshold was set with

    episode: Episode | None = streaming()
    remedy: Remedy | None = streaming()  # None is the baseline
    began: int | None = streaming()  # the row of the stream from which it first acted

    def bind(self, model: TappedModel) -> None:
        model.softmax_head(self.name)
        has_norms = any(layer.running_var is not None for layer in model.batch_norms)
        self.network = LowerNorms(model) if has_norms else None
        if self.escalate:
            self.escalation = self.escalation or Nctta()
            self.escalation.bind(model)

    def fit(self, normal: Normal) -> None:
        data, calibration = normal.signals, normal.calibration
        require(
            calibration and len(calibration) >= _NORMAL_ROWS,
            f"The adapter auto needs {2 * _NORMAL_ROWS} held-out rows or more. Add data.",
        )
        assert calibration is not None
        self.detector, self.lookout = AutoDetector().fit(data), data.shared(lookout_for)
        self.drift = monitor_for(calibration, self.lookout, self.detector)
        scores = calibration.map(self.detector)
        self.normal_scores = float(scores.quantile(0.25)), float(scores.quantile(0.95))
        self.usual = Usual.of(data)

    def reset(self) -> None:
        super().reset()
        for part in filter(None, (self.drift, self.escalation)):
            part.reset()

    def settle(self) -> None:
        """Makes the present remedy the one for normal data, once `calibrate` has measured it."""
        self.baseline, self.remedy, self.episode = self.remedy or self.baseline, None, None

    @property
    def revision(self) -> int | None:
        drifted = self.remedy or (self.drift and self.drift.ongoing)
        by_batch = (
            self.baseline.route == "gradient" and self.escalation and self.escalation.rows_interact
        )
        return None if drifted or by_batch else 0

    def forward(self, feed: Feed) -> Signals:
        if not self.frozen:
            assert self.drift is not None
            start, remedy = self.drift.rows, self.remedy or self.baseline
            spared = remedy.route != "source" and not (self.episode and self.episode.on_trial)
            source = self._watch(sampled(feed, start) if spared else feed, len(feed.inputs))
            self._follow_drift(source)
            if self.episode:
                self.began = start if self.began is None else self.began
                self.steps += 1
                return self._adapt(feed, self.episode)
        remedy = self.remedy or self.baseline
        return remedy.centred(self._run(feed, remedy))

    def _watch(self, seen: Feed | None, rows: int) -> Signals | None:
        assert self.drift is not None
        if seen is None:
            self.drift.update(torch.empty(0, 0), rows)
            return None
        finite = seen.source.finite()
        observed = self.lookout(seen.source, self.detector(seen.source), seen.inputs)
        self.drift.update(observed[finite], rows)
        return seen.source[finite]

    def _follow_drift(self, source: Signals | None) -> None:
        assert self.drift is not None
        if not self.drift.ongoing:
            self.episode = self.remedy = None
        elif not self.episode or self.episode.ends_with(source):
            self.episode, self.remedy = Episode(), Remedy()
            self.episode.watched = source.features if source else None

    def _adapt(self, feed: Feed, episode: Episode) -> Signals:
        assert self.remedy is not None
        route, on_trial = self.remedy.route, episode.on_trial
        first = self._run(feed, self.remedy)
        scores = self.detector(self.remedy.centred(first))
        rows = feed.may_learn(first) & episode.familiar(scores, self.normal_scores)

        passes: dict[Route, Signals] = {route: first}
        if on_trial:
            passes |= self._try_both(feed, episode, rows)
        elif route == "gradient" and self.escalation:
            passes = {route: self.escalation(replace(feed, learnable=rows))}
        for name, signals in passes.items():
            episode.remember(name, signals[rows & signals.finite()])

        if episode.is_due(len(feed.inputs)) or on_trial != episode.on_trial:
            self._decide(episode, route, on_trial)
        answer = passes.get(self.remedy.route) or self._run(feed, self.remedy)
        return self.remedy.centred(answer)

    def _try_both(self, feed: Feed, episode: Episode, rows: Tensor) -> dict[Route, Signals]:
        passes: dict[Route, Signals] = {"source": feed.source}
        if self.network and rows.any():
            inputs = replace(feed.inputs, keep_output=False)[rows]
            episode.statistics = self.network.learn(inputs, episode.statistics, episode.tried_rows)
            passes["norms"] = self.network(feed.inputs, episode.statistics)
        episode.tried_rows += int(rows.sum())
        return passes

    def _decide(self, episode: Episode, route: Route, on_trial: bool) -> None:
        route = episode.better_route(self.usual, self.detector) if on_trial else route
        centring, strength = episode.centring(self.usual, route)
        trial_ends, weights = on_trial and not episode.on_trial, None
        # NCTTA takes the batch's statistics, so it needs the stream's to have been a help.
        if (
            self.escalation
            and trial_ends
            and strength > 0.5
            and (route == "norms" or not self.network)
        ):
            self.escalation.restart()
            route, centring = "gradient", None
        elif self.escalation and route == "gradient":
            weights = self.escalation.weights
            if centring and strength == 0:  # its answers have collapsed into a few classes
                self.episode, route, centring = Episode(), "source", None
        self.remedy = Remedy(route, episode.statistics, weights, centring)

    def _run(self, feed: Feed, remedy: Remedy) -> Signals:
        if remedy.route == "norms" and self.network and remedy.statistics:
            return self.network(feed.inputs, remedy.statistics)
        if remedy.route == "gradient" and self.escalation:
            return self.escalation.run(feed.inputs, remedy.weights)
        return feed.source
