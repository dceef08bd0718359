"""One remedy after another: each learns, stands trial on later rows, and is kept or dropped."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from shiftguard.adapters._shared.correction import Correction, Corrector
from shiftguard.adapters._shared.pieces import own_needs
from shiftguard.adapters._shared.remedy import Remedy
from shiftguard.adapters.auto.centring import Layers
from shiftguard.adapters.auto.episode import EVERY, WINDOW, Episode, Window, appended, is_due
from shiftguard.adapters.auto.evidence import Evidence
from shiftguard.adapters.auto.treatment import Treatment, corrected
from shiftguard.adapters.base import Feed
from shiftguard.core import Signals
from shiftguard.errors import UnsoundError

_FIRST_ROWS = 32  # nothing is decided on fewer
_MIX_ROWS = 48
_RECENT_ROWS = 64
_CROWDING = "the answers crowd into a few classes"


@dataclass
class Learning:
    """An episode's work on one batch."""

    network: Corrector
    remedies: list[Remedy]
    episode: Episode
    evidence: Evidence
    feed: Feed
    note: Callable[[str], None]

    @property
    def remedy(self) -> Remedy | None:
        return next((x for x in self.remedies if x.name == self.episode.remedy), None)

    @property
    def upcoming(self) -> Remedy | None:
        return next((x for x in self.remedies if x.name in self.episode.waiting), None)

    def answer(self, rows: Tensor) -> Signals:
        """The answers to a few shifted rows, which it also learns from."""
        episode, before = self.episode, self.episode.learnt_rows
        if not episode.remedy and self.upcoming and not self.upcoming.trains:
            self._start(self.upcoming)
        if remedy := self.remedy:
            answer = self._try(remedy, rows) if remedy.has_learnt else self._teach(remedy, rows)
        else:
            if not episode.waiting:
                self.network.fold(episode.standing, len(rows))
            answer = corrected(self.network, self.feed, rows, episode.standing)
            episode.kept.add(answer[self._choose(rows, answer)])
        earlier, led = episode.treatment, episode.leads
        if is_due(before, episode.learnt_rows) and not episode.settled:
            self._decide()
        # A centring suits the correction that it was measured under.
        return (episode.treatment if episode.leads == led else earlier).centred(answer)

    def rest(self, rows: Tensor) -> Signals:
        """The answers alone, in one pass."""
        treatment = self.episode.treatment
        return treatment.centred(corrected(self.network, self.feed, rows, treatment.correction))

    def _choose(self, rows: Tensor, signals: Signals) -> Tensor:
        episode = self.episode
        scores = self.evidence.finding.score(episode.treatment.centred(signals))
        episode.scores = appended(episode.scores, scores[scores.isfinite()])
        chosen = signals.finite() & self.evidence.is_familiar(scores, episode.scores)
        if self.feed.learnable is not None:
            chosen &= self.feed.learnable[rows].to(chosen)
        episode.learnt_rows += int(chosen.sum())
        return chosen

    def _start(self, remedy: Remedy) -> None:
        episode = self.episode
        episode.remedy, episode.waiting = remedy.name, episode.waiting[1:]
        remedy.start(episode.standing)
        episode.leads = remedy.trains
        episode.tried = episode.kept.cut() if episode.leads else Window()

    def _teach(self, remedy: Remedy, rows: Tensor) -> Signals:
        episode = self.episode

        def choose(signals: Signals) -> Tensor:
            chosen = self._choose(rows, signals)
            (episode.tried if episode.leads else episode.kept).add(signals[chosen])
            return chosen

        answering = remedy.correction if episode.leads else episode.standing
        try:
            return remedy.take(self.feed.inputs[rows], answering, choose, own_needs(self.feed))
        except UnsoundError:
            self._end(remedy, "dropped", ", as no gradient reaches the model's layers")
            return corrected(self.network, self.feed, rows, episode.standing)

    def _try(self, remedy: Remedy, rows: Tensor) -> Signals:
        episode, score = self.episode, self.evidence.finding.score
        both = (episode.standing, remedy.correction)
        old, new = (corrected(self.network, self.feed, rows, correction) for correction in both)
        answer = new if episode.leads else old
        chosen = self._choose(rows, answer) & old.finite() & new.finite()
        episode.kept.add(old[chosen])
        episode.tried.add(new[chosen])
        # Without inner layers, which look familiar once aligned, whether or not that has helped.
        changes = score(Signals(new.features, new.z)) - score(Signals(old.features, old.z))
        episode.score_changes = appended(episode.score_changes, changes[chosen])
        return answer

    def _decide(self) -> None:
        episode, usual = self.episode, self.evidence.usual
        if remedy := self.remedy:
            self._judge(remedy)
        leader = self.remedy if episode.leads else None
        window, correction = (
            (episode.tried, leader.correction) if leader else (episode.kept, episode.standing)
        )
        episode.treatment = Treatment(correction, gate=episode.treatment.gate)
        if window.rows < _FIRST_ROWS:
            return
        trains = leader is not None and leader.trains
        latest = window.latest(_RECENT_ROWS if trains else WINDOW)
        is_shift = trains or self.evidence.is_shift(latest.z, episode.surer)
        balance = usual.balance(latest.z, self._layers(correction)) if is_shift else 0
        if balance:
            episode.treatment = replace(episode.treatment, centring=usual.centring(latest, balance))
        if episode.remedy:
            return
        # What answers before its trial may start only once the rows allow it.
        allowed = balance > 0.5 and window.rows >= _MIX_ROWS
        allowed = allowed and self.evidence.is_shift(latest.z, episode.surer, plainly=True)
        if allowed and self.upcoming and self.upcoming.trains:
            self._start(self.upcoming)
        elif window.rows >= WINDOW:
            self._settle(is_shift, balance)

    def _judge(self, remedy: Remedy) -> None:
        episode, evidence, changes = self.episode, self.evidence, self.episode.score_changes
        if remedy.trains and evidence.usual.crowds(
            episode.tried.latest(_RECENT_ROWS).z, self._layers(remedy.correction)
        ):
            self._end(remedy, "dropped", f", as {_CROWDING}")
            return
        if remedy.suits_any_mix and not (remedy.has_learnt or episode.leads):
            episode.leads = evidence.is_urgent(episode.kept.latest())
        if changes is None or (rows := len(changes)) < _FIRST_ROWS:
            return
        old, new = (window.latest(rows).z for window in (episode.kept, episode.tried))
        surer = evidence.confidence(new) / evidence.confidence(old)
        if remedy.correction.alignments and not episode.standing.alignments:
            episode.wrecked = evidence.usual.was_wrecked(episode.tried.latest(), surer)
        objection = self._objection(remedy, surer, changes)
        episode.leads = not objection
        if not remedy.suits_any_mix and episode.tried.rows < _RECENT_ROWS:  # too few to show a mix
            return
        if objection == _CROWDING and evidence.is_far_surer(surer) and rows < 2 * _RECENT_ROWS:
            return  # the mix is the least certain sign, and there is much to gain
        if objection:
            self._end(remedy, "dropped", f", as {objection}")
            return
        episode.standing, episode.kept = remedy.correction, episode.tried.cut(rows + EVERY)
        episode.surer *= surer
        found = f"on {rows} later rows it changed the confidence by {surer - 1:+.0%}"
        self._end(remedy, "kept", f": {found}")

    def _objection(self, remedy: Remedy, surer: float, changes: Tensor) -> str | None:
        episode, evidence = self.episode, self.evidence
        effect = evidence.effect(remedy, surer, float(changes.median()))
        layers, rows = self._layers(remedy.correction), max(len(changes), _RECENT_ROWS)
        if effect == "none":
            return f"it did not help on {len(changes)} later rows"
        if not evidence.is_shift(episode.tried.latest(len(changes)).z, episode.surer * surer, True):
            return "the rows may be unknown and not shifted"
        # Aligned vectors are centred vectors, which say nothing of the mix.
        window = episode.tried if evidence.separation is not None else episode.kept
        balanced = evidence.usual.balance(window.latest(rows).z, layers) > 0.5
        return None if balanced or effect == "cures" else _CROWDING

    def _layers(self, correction: Correction) -> Layers:
        if not correction.alignments:
            return "own"
        return "rescued" if self.episode.wrecked else "aligned"

    def _end(self, remedy: Remedy, verb: str, reason: str) -> None:
        episode = self.episode
        episode.remedy, episode.leads, episode.tried = None, False, Window()
        episode.score_changes = None
        remedy.reset()
        self.note(f"it {verb} the remedy {remedy.name}{reason}")

    def _settle(self, is_shift: bool, balance: float) -> None:
        episode = self.episode
        episode.settled, episode.held_back, episode.waiting = True, balance <= 0.5, []
        episode.kept, episode.scores = Window(), None
        if not is_shift:
            self.note("it held back, as the unusual rows look unknown and not shifted")
        elif episode.held_back:
            self.note(f"it held back what needs the usual mix of classes, as {_CROWDING}")
        if not episode.treatment.is_empty:
            centred = ", with the features re-centred" * bool(episode.treatment.centring)
            self.note(f"it froze the correction{centred}")
