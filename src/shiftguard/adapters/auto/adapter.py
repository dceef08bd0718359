"""Adaptation that is safe to leave on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shiftguard.adapters._shared.correction import Correction
from shiftguard.adapters._shared.pieces import STEP
from shiftguard.adapters._shared.remedy import CorrectingAdapter, Remedy
from shiftguard.adapters.auto.centring import SourceStatistics
from shiftguard.adapters.auto.cues import Cues
from shiftguard.adapters.auto.episode import EVERY, WINDOW, Episode
from shiftguard.adapters.auto.evidence import Evidence
from shiftguard.adapters.auto.learning import Learning
from shiftguard.adapters.auto.treatment import Treatment, routed
from shiftguard.adapters.base import Feed, Finding, Normal, Score
from shiftguard.adapters.burst import Burst
from shiftguard.adapters.covariance import Covariance
from shiftguard.adapters.spectrum import Spectrum
from shiftguard.core import Signals
from shiftguard.errors import UnsoundError, require
from shiftguard.models import TappedModel
from shiftguard.parts import fitted, streaming

_NORMAL_ROWS = 10
_LONG_BURST = 2048
_MOST_NOTES = 16
_FEW_ROWS = 2
_WATCHED_BEHIND_GATE = 64  # the monitor gets one row in so many


class AutoAdapter(CorrectingAdapter):
    """Test-time adaptation that changes nothing until the drift monitor's alarm.

    It then tells the shifted rows from the clean ones, and tries `Spectrum`, `Covariance` and
    `Burst` on them in turn. Each is checked on rows that it has not learnt from, and dropped if it
    does not help. The last two, and NEO's centring after them, are used only where the class mix
    allows. Then the correction is frozen, until the shift changes or ends.

    Args:
        escalate: Whether the burst goes on for 2,048 rows, and not 256. Off by default.

    Attributes:
        actions: What it has done on this stream, as sentences.

    Raises:
        UnsoundError: The model has no classes that exclude each other.
        ShiftguardError: There are fewer than 20 held-out rows.
    """

    name = "auto"
    needs_held_out = follows_drift = True
    escalate: bool = False

    normal_scores: tuple[float, float] = fitted()  # their lower quartile and 95th percentile
    usual: SourceStatistics = fitted()
    cues: Cues | None = fitted()
    remedies: list[Remedy] = fitted([])
    baseline: Treatment = fitted(Treatment())  # what the threshold was set with

    episode: Episode | None = streaming()
    active: bool = streaming(False)  # the episode's treatment answers, and not the baseline
    notes: list[str] = streaming([])

    def bind(self, model: TappedModel) -> None:
        model.softmax_classes(self.name)
        super().bind(model)
        if self.usual and model.head:
            self.usual = self.usual.with_head(model.head)
        for published in filter(None, (self.baseline.published, self.present.published)):
            published.bind(model)
        self.remedies = list(filter(self._suits, self.remedies))

    def _suits(self, remedy: Remedy) -> bool:
        with suppress(UnsoundError):
            remedy.use(self.network)
            return True
        return False

    @property
    def input_rows(self) -> int:
        return WINDOW

    def fit(self, normal: Normal) -> None:
        require(
            normal.scores is not None and len(normal.scores) >= _NORMAL_ROWS,
            f"The adapter auto needs {2 * _NORMAL_ROWS} held-out rows or more. Add data.",
        )
        assert normal.scores is not None
        low, high = (float(normal.scores.quantile(share)) for share in (0.25, 0.95))
        self.normal_scores, self.usual = (low, high), SourceStatistics.of(normal.signals)

        example, spectrum = self.network.source.example, Spectrum(rows=2 * EVERY)
        are_texts = example is None or not example.main.is_floating_point()
        burst = Burst(rows=_LONG_BURST) if self.escalate else Burst()
        remedies = () if are_texts else (spectrum, Covariance(), burst)
        self.remedies = list(filter(self._suits, remedies))
        normal = replace(normal, inputs=list(self.measured(normal.inputs if self.remedies else ())))
        for remedy in self.remedies:
            remedy.fit(normal)
        if spectrum in self.remedies:
            self.cues = Cues.of_images([x.main for x in normal.inputs], spectrum.colours)
        else:
            self.cues = Cues.of_features(normal.signals)

    def reset(self) -> None:
        super().reset()
        for remedy in self.remedies:
            remedy.reset()

    @property
    def present(self) -> Treatment:
        """What answers now."""
        return self.episode.treatment if self.episode and self.active else self.baseline

    @contextmanager
    def calibrating(self, feeds: Sequence[Feed], score: Score) -> Iterator[None]:
        """The data need not be like the stream or the last calibration. So of their corrections,
        and none, the one that the data's cues ask for, or under which it looks most familiar,
        becomes the baseline."""

        latest = self.episode.treatment if self.episode else self.baseline

        def strangeness(treatment: Treatment) -> float:
            if treatment.gate and treatment.gate.separation > 1 and self.cues and feeds:
                shifted = treatment.gate(torch.cat(list(map(self.cues, feeds))))
                if shifted.float().mean() < 0.25:
                    return torch.inf
                if treatment is latest and self.cues.come_first:
                    return -torch.inf  # it has passed its trials on such rows
            scores = [score(self._treated(feed, treatment)) for feed in feeds]
            return float(torch.cat(scores).nanmedian()) if feeds else 0.0

        before = self.baseline, self.episode, self.active, self.notes
        self.baseline = min((Treatment(), self.baseline, latest), key=strangeness)
        self.episode, self.active, self.notes = None, False, []
        try:
            with super().calibrating(feeds, score):
                yield
        except BaseException:
            self.baseline, self.episode, self.active, self.notes = before
            raise

    @property
    def has_baseline(self) -> bool:
        return not self.baseline.is_empty

    @property
    def revision(self) -> int | None:
        by_batch = self.baseline.published and self.baseline.published.revision is None
        return None if self.active or by_batch else 0

    @property
    def actions(self) -> list[str]:
        fixed = ["It applies the correction that calibrate fixed."] * self.has_baseline
        return [*fixed, *self.notes]

    @property
    def reads_source(self) -> bool:
        present = self.present
        if (
            present.gate
            and self.cues
            and (present.gate.clean_share > 0.5 or not self.cues.come_first)
        ):
            return True
        bursts = self.active and self.episode and self.episode.remedy == Burst.name
        return present.correction.is_empty and not (present.published or bursts)

    @property
    def watched_every(self) -> int:
        """The gate notices clean rows and a change of shift sooner than the monitor could."""
        gate = self.present.gate
        sharp = gate and gate.separation > 1
        return _WATCHED_BEHIND_GATE if sharp else super().watched_every

    @property
    def final(self) -> Correction | None:
        learns = self.active and not self.frozen and not (self.episode and self.episode.settled)
        present = self.present
        return None if learns or present.is_empty or present.published else present.correction

    def traced(self, feed: Feed) -> Signals:
        return self.present.traced(self.network, feed, self.cues(feed) if self.cues else None)

    def forward(self, feed: Feed) -> Signals:
        finding = None if self.frozen else feed.finding
        if finding is None or not self._goes_on(finding):
            return self._treated(feed, self.present)
        self.steps += 1
        if not (self.episode and self.episode.settled):
            self.screen(feed)
        cues = self.cues(feed) if self.cues else None
        usable = None if cues is None else cues[feed.may_learn(Signals(cues))]
        episode = self._episode_for(finding, usable)
        episode.watch(len(feed.inputs), usable, self.cues.clean if self.cues else None)
        gate = episode.treatment.gate
        if episode.settled or (self.cues and not gate):
            return self._treated(feed, episode.treatment, cues)
        visible = gate.separation if gate and self.cues and self.cues.come_first else None
        evidence = Evidence(self.usual, self.normal_scores, finding, visible)
        note = partial(self._note, finding)
        learning = Learning(self.network, self.remedies, episode, evidence, feed, note)
        step = STEP if episode.remedy or episode.waiting else None
        # A call of a row or two cannot pay for both the monitor's own pass and a lesson.
        rests = len(feed.inputs) <= _FEW_ROWS and finding.seen and not feed.has_source
        answer = learning.rest if rests else learning.answer
        return routed(self.network, feed, gate(cues) if gate else None, answer, step)

    def _treated(self, feed: Feed, treatment: Treatment, cues: Tensor | None = None) -> Signals:
        if cues is None and treatment.gate and self.cues:
            cues = self.cues(feed)
        signals: Signals = treatment(self.network, feed, cues)
        return signals

    def _note(self, finding: Finding, sentence: str) -> None:
        self.notes = [*self.notes, f"At row {finding.position:,}, {sentence}."][-_MOST_NOTES:]

    def _goes_on(self, finding: Finding) -> bool:
        """If not, a finished correction is kept at hand, for a shift that comes back each night."""
        # A shift can make all features alike. It is no frozen source if its classes have come back.
        if finding.drift and (finding.drift != "frozen" or (self.active and self.present.centring)):
            return True
        if self.active:
            self._note(finding, "the drift ended, and it stopped")
            if not (self.episode and self.episode.settled) or self.present.is_empty:
                self.episode = None
            self.active = False
        return False

    def _episode_for(self, finding: Finding, cues: Tensor | None) -> Episode:
        episode, names = self.episode, [remedy.name for remedy in self.remedies]
        if episode is None:
            self._note(finding, "it started")
            episode = Episode(names)
        elif self._has_changed(episode, finding, cues):
            self._note(finding, "the shift changed, and it started afresh")
            episode = Episode(names)
        elif episode.idle_rows > episode.patience:
            self._note(finding, "it tried again")
            episode = Episode(names, 2 * episode.patience)
        elif not self.active:
            self._note(finding, "the shift came back, and so did its correction")
        self.episode, self.active = episode, True
        return episode

    def _has_changed(self, episode: Episode, finding: Finding, cues: Tensor | None) -> bool:
        if cues is None:  # a guard of format 1 has none
            seen = finding.seen
            return bool(seen and episode.change.has_changed(seen.features, self.usual.mean))
        gate = episode.treatment.gate
        return episode.change.has_changed(cues[gate.is_unusual(cues)], 0) if gate else False
