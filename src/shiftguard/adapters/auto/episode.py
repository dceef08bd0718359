"""What the safe adapter remembers of one shift."""

from typing import Literal

import torch
from torch import Tensor

from shiftguard.adapters.auto.centring import Centring, SourceStatistics, confidence
from shiftguard.adapters.auto.norms import Statistics
from shiftguard.adapters.base import Score
from shiftguard.core import Signals
from shiftguard.parts import Part, fitted

Route = Literal["source", "norms", "gradient"]
WINDOW = 512
FIRST_ROWS = 32  # nothing is decided on fewer
TRIAL_ROWS = 128  # until then, the unadapted model and the stream's statistics both run
_DECIDE_EVERY = 16
_LONGEST = 8192  # rows; a slow drift would leave the statistics behind
_CHANGE = 4.0  # times the squared distance that chance puts between two means
_SURER = 1.02
_MORE_FAMILIAR = 0.2  # in the median score, whose unit is the normal rows' interquartile range


def _joined(old: Tensor | None, new: Tensor) -> Tensor:
    return new if old is None else torch.cat([old, new])


class Correction(Part, tag="correction"):
    route: Route = "source"
    statistics: Statistics | None = None
    weights: Tensor | None = None  # of the gradient adapter
    centring: Centring | None = None

    def centred(self, signals: Signals) -> Signals:
        centred: Signals = self.centring(signals) if self.centring else signals
        return centred


class Episode(Part, tag="episode"):
    rows: int = fitted(0)
    tried_rows: int = fitted(0)  # those that `statistics` come from
    statistics: Statistics | None = fitted()
    scores: Tensor | None = fitted()
    watched: Tensor | None = fitted()  # unadapted features, of unknown rows too
    windows: dict[str, tuple[Tensor, Tensor]] = fitted({})  # features and logits, by route

    @property
    def on_trial(self) -> bool:
        return self.tried_rows < TRIAL_ROWS

    def window(self, route: Route) -> Signals | None:
        enough = route in self.windows and len(self.windows[route][0]) >= FIRST_ROWS / 2
        return Signals(*self.windows[route]) if enough else None

    def remember(self, route: Route, signals: Signals) -> None:
        old = [Signals(*self.windows[route])] if route in self.windows else []
        kept = Signals.concatenate([*old, Signals(signals.features, signals.z)])[-WINDOW:]
        self.windows = self.windows | {route: (kept.features, kept.z)}

    def familiar(self, scores: Tensor, normal_scores: tuple[float, float]) -> Tensor:
        """Which rows are not unknown. A shift raises every score, so the normal threshold is raised
        by as much as the stream's lower quartile has risen."""
        quartile, threshold = normal_scores
        self.scores = _joined(self.scores, scores[scores.isfinite()])[-WINDOW:]
        if not len(self.scores):
            return scores.isfinite()
        return scores <= threshold + max(0.0, float(self.scores.quantile(0.25)) - quartile)

    def ends_with(self, source: Signals | None) -> bool:
        """Takes in the latest unadapted rows, and says whether they have moved from the earlier."""
        if self.rows > _LONGEST:
            return True
        if not source:
            return False
        features = _joined(self.watched, source.features)
        self.watched = features[-WINDOW:]
        count = max(len(source), FIRST_ROWS // 2)
        earlier, latest = features[:-count], features[-count:]
        if len(earlier) < FIRST_ROWS:
            return False
        chance = earlier.var(0).sum() / len(earlier) + latest.var(0).sum() / count
        return bool((latest.mean(0) - earlier.mean(0)).square().sum() > _CHANGE * chance)

    def is_due(self, new_rows: int) -> bool:
        """Counts rows, and says whether to decide again. Single rows do not each pay for that."""
        before, self.rows = self.rows, self.rows + new_rows
        return self.rows >= FIRST_ROWS and self.rows // _DECIDE_EVERY > before // _DECIDE_EVERY

    def better_route(self, usual: SourceStatistics, score: Score) -> Route:
        """Far lower scores show that the stream's statistics help, whatever its classes. On a
        balanced stream, the two can also be compared after centring, which shows smaller gains."""
        source, norms = self.window("source"), self.window("norms")
        if not (source and norms):
            return "source"
        if score(norms).median() < score(source).median() - _MORE_FAMILIAR:
            return "norms"
        source, norms = (usual.centring(x)(x) for x in (source, norms))
        surer = confidence(norms.z) > _SURER * confidence(source.z)
        better = surer or score(norms).median() < score(source).median() - _MORE_FAMILIAR / 2
        return "norms" if better and self.centring(usual, "norms")[1] else "source"

    def centring(self, usual: SourceStatistics, route: Route) -> tuple[Centring | None, float]:
        """What to apply after `route`, and its strength from 0 to 1."""
        window = self.window(route)
        if window is None:
            return None, 0.0
        centring = usual.centring(window)
        strength = usual.strength(window, centring, corrected=route == "norms")
        return centring.scaled(strength), strength
