"""What the safe adapter remembers of one shift."""

from typing import Literal

import torch
from torch import Tensor

from shiftguard.adapters.auto_centring import Centring, Usual, confidence
from shiftguard.adapters.auto_norms import Statistics
from shiftguard.parts import Part, fitted
from shiftguard.signals import Signals

Route = Literal["source", "norms", "gradient"]
WINDOW = 512
FIRST_ROWS = 32  # nothing is decided on fewer
TRIAL_ROWS = 128  # until then, the unadapted model and the stream's statistics both run
_DECIDE_EVERY = 16
_LONGEST = 8192  # rows; a slow drift would leave the statistics behind
_CHANGE = 4.0  # times the squared distance that chance puts between two means


class Remedy(Part):
    route: Route = "source"
    statistics: Statistics | None = None
    weights: Tensor | None = None  # of the gradient adapter
    centring: Centring | None = None

    def centred(self, signals: Signals) -> Signals:
        centred: Signals = self.centring(signals) if self.centring else signals
        return centred


class Episode(Part):
    rows: int = fitted(0)
    tried_rows: int = fitted(0)  # those that `statistics` come from
    statistics: Statistics | None = fitted()
    scores: Tensor | None = fitted()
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
        finite = scores[scores.isfinite()]
        self.scores = (finite if self.scores is None else torch.cat([self.scores, finite]))[
            -WINDOW:
        ]
        if not len(self.scores):
            return scores.isfinite()
        return scores <= threshold + max(0.0, float(self.scores.quantile(0.25)) - quartile)

    def is_over(self, source: Signals | None) -> bool:
        """Whether the latest unadapted features have moved away from the earlier ones."""
        if self.rows > _LONGEST:
            return True
        if not source or "source" not in self.windows:
            return False
        features = torch.cat([self.windows["source"][0], source.features])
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

    def better_route(self, usual: Usual) -> Route:
        source, norms = self.window("source"), self.window("norms")
        return "norms" if source and norms and _statistics_help(usual, source, norms) else "source"

    def centring(self, usual: Usual, route: Route) -> tuple[Centring | None, float]:
        """What to apply after `route`, and its strength from 0 to 1."""
        window = self.window(route)
        if window is None:
            return None, 0.0
        centring = usual.centring(window)
        strength = usual.strength(window, centring)
        return centring.scaled(strength), strength


def _statistics_help(usual: Usual, source: Signals, norms: Signals) -> bool:
    centring = usual.centring(norms)
    surer = confidence(centring(norms).z) > confidence(usual.centring(source)(source).z)
    return surer and usual.strength(norms, centring) > 0
