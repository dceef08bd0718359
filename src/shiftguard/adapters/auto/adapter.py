"""Adaptation that is safe to leave on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from shiftguard.adapters._shared.forked import ForkAdapter
from shiftguard.adapters.auto.centring import SourceStatistics
from shiftguard.adapters.auto.episode import Correction, Episode, Route
from shiftguard.adapters.auto.norms import LowerNorms
from shiftguard.adapters.base import Feed, Finding, Normal, Score
from shiftguard.adapters.nctta import Nctta
from shiftguard.core import Signals
from shiftguard.errors import require
from shiftguard.models import TappedModel
from shiftguard.parts import fitted, streaming

_NORMAL_ROWS = 10


class AutoAdapter(ForkAdapter):
    """Test-time adaptation that changes nothing until the drift monitor's alarm.

    It then tries the stream's BatchNorm statistics (arXiv 2006.16971) against the unadapted model,
    and keeps the one that the model finds more familiar. It re-centres as NEO does (arXiv
    2510.05635), as far as the class mix allows:

        h' = h − strength·(μ_stream − μ_source),      0 ≤ strength ≤ 1

    It starts afresh when the shift changes, and stops when it ends.

    Args:
        escalate: Whether to go on to NCTTA while the stream's classes are balanced. Off by default.

    Raises:
        UnsoundError: The model has no linear head of classes that exclude each other.
        ShiftguardError: There are fewer than 20 held-out rows.
    """

    name = "auto"
    needs_held_out = follows_drift = True
    escalate: bool = False

    normal_scores: tuple[float, float] = fitted()  # their lower quartile and 95th percentile
    usual: SourceStatistics = fitted()
    escalation: Nctta | None = fitted()
    baseline: Correction = fitted(Correction())  # what the threshold was set with

    episode: Episode | None = streaming()
    correction: Correction | None = streaming()  # None is the baseline
    began: int | None = streaming()  # the row of the stream from which it first acted

    def bind(self, model: TappedModel) -> None:
        model.softmax_classes(self.name)
        has_norms = any(layer.running_var is not None for layer in model.batch_norms)
        self.network = LowerNorms(model) if has_norms else None
        if self.escalate:
            self.escalation = self.escalation or Nctta()
            self.escalation.bind(model)

    def fit(self, normal: Normal) -> None:
        require(
            normal.scores is not None and len(normal.scores) >= _NORMAL_ROWS,
            f"The adapter auto needs {2 * _NORMAL_ROWS} held-out rows or more. Add data.",
        )
        assert normal.scores is not None
        low, high = (float(normal.scores.quantile(share)) for share in (0.25, 0.95))
        self.normal_scores, self.usual = (low, high), SourceStatistics.of(normal.signals)

    def reset(self) -> None:
        super().reset()
        if self.escalation:
            self.escalation.reset()

    @contextmanager
    def calibrating(self, feeds: Sequence[Feed], score: Score) -> Iterator[None]:
        """The data need not be like the stream or the last calibration. So of their corrections,
        and none, the one under which it looks most familiar becomes the baseline."""

        def strangeness(correction: Correction) -> float:
            scores = [score(correction.centred(self._run(feed, correction))) for feed in feeds]
            return float(torch.cat(scores).nanmedian()) if feeds else 0.0

        before = self.baseline, self.correction, self.episode
        best = min(filter(None, (Correction(), self.baseline, self.correction)), key=strangeness)
        self.baseline, self.correction, self.episode = best, None, None
        try:
            with super().calibrating(feeds, score):
                yield
        except BaseException:
            self.baseline, self.correction, self.episode = before
            raise

    @property
    def has_baseline(self) -> bool:
        return self.baseline.route != "source" or self.baseline.centring is not None

    @property
    def revision(self) -> int | None:
        by_batch = (
            self.baseline.route == "gradient" and self.escalation and self.escalation.rows_interact
        )
        return None if self.correction or by_batch else 0

    @property
    def reads_source(self) -> bool:
        on_trial = self.episode is not None and self.episode.on_trial
        return on_trial or (self.correction or self.baseline).route == "source"

    def forward(self, feed: Feed) -> Signals:
        if not self.frozen and feed.finding:
            self._follow(feed.finding)
            if self.episode:
                self.began = feed.finding.position if self.began is None else self.began
                self.steps += 1
                return self._adapt(feed, self.episode, feed.finding.score)
        correction = self.correction or self.baseline
        return correction.centred(self._run(feed, correction))

    def _follow(self, finding: Finding) -> None:
        if not finding.ongoing:
            self.episode = self.correction = None
        elif not self.episode or self.episode.ends_with(finding.seen):
            self.episode, self.correction = Episode(), Correction()
            self.episode.watched = finding.seen.features if finding.seen else None

    def _adapt(self, feed: Feed, episode: Episode, score: Score) -> Signals:
        assert self.correction is not None
        route, on_trial = self.correction.route, episode.on_trial
        first = self._run(feed, self.correction)
        scores = score(self.correction.centred(first))
        rows = feed.may_learn(first) & episode.familiar(scores, self.normal_scores)

        passes: dict[Route, Signals] = {route: first}
        if on_trial:
            passes |= self._try_both(feed, episode, rows)
        elif route == "gradient" and self.escalation:
            passes = {route: self.escalation(replace(feed, learnable=rows))}
        for name, signals in passes.items():
            episode.remember(name, signals[rows & signals.finite()])

        if episode.is_due(len(feed.inputs)) or on_trial != episode.on_trial:
            self._decide(episode, route, on_trial, score)
        answer = passes.get(self.correction.route) or self._run(feed, self.correction)
        return self.correction.centred(answer)

    def _try_both(self, feed: Feed, episode: Episode, rows: Tensor) -> dict[Route, Signals]:
        passes: dict[Route, Signals] = {"source": feed.source}
        if self.network and rows.any():
            inputs = replace(feed.inputs, keep_output=False)[rows]
            episode.statistics = self.network.learn(inputs, episode.statistics, episode.tried_rows)
            passes["norms"] = self.network(feed.inputs, episode.statistics)
        episode.tried_rows += int(rows.sum())
        return passes

    def _decide(self, episode: Episode, route: Route, on_trial: bool, score: Score) -> None:
        route = episode.better_route(self.usual, score) if on_trial else route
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
        self.correction = Correction(route, episode.statistics, weights, centring)

    def _run(self, feed: Feed, correction: Correction) -> Signals:
        if correction.route == "norms" and self.network and correction.statistics:
            return self.network(feed.inputs, correction.statistics)
        if correction.route == "gradient" and self.escalation:
            return self.escalation.run(feed.inputs, correction.weights)
        return feed.source
