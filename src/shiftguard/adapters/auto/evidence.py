"""Judging without labels: is this a shift at all, and has a remedy helped?"""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from shiftguard.adapters._shared.remedy import Remedy
from shiftguard.adapters.auto.centring import SourceStatistics, confidence
from shiftguard.adapters.base import Finding
from shiftguard.core import Signals

Effect = Literal["none", "helps", "cures"]  # a cure is so plain that a skewed stream gets it too

# Ratios of the mean confidence, with a remedy and without.
_LESS_SURE, _SURER, _FAR_SURER, _REVIVED = 0.97, 1.02, 1.08, 1.2
_SLIGHT = 0.1  # a change of the median score, whose unit is the normal rows' interquartile range


@dataclass(frozen=True)
class Evidence:
    usual: SourceStatistics
    normal_scores: tuple[float, float]  # their lower quartile and 95th percentile
    finding: Finding
    separation: float | None  # how plainly the pixels show the shift; None for other inputs

    @property
    def suspect(self) -> bool:
        """Some rows have moved far and the rest not at all, as when unknown inputs come."""
        return self.finding.drift == "unknowns"

    def confidence(self, logits: Tensor) -> float:
        """Once centred, since a shift can make a model sure of one wrong class."""
        return confidence(self.usual.centred(logits))

    def is_familiar(self, scores: Tensor, recent: Tensor) -> Tensor:
        """Which rows are not unknown. A shift raises every score, and some classes' more than
        others'. So the normal threshold is raised by twice the rise of the lower quartile."""
        quartile, threshold = self.normal_scores
        rise = float(recent.quantile(0.25)) - quartile if len(recent) else 0
        return scores <= threshold + 2 * max(0, rise)

    def is_shift(self, logits: Tensor, surer: float, plainly: bool = False) -> bool:
        """Unknown inputs leave the model unsure too. But no filter makes it much surer of them, and
        they differ from each other, where fog or noise changes all inputs alike. So the less the
        pixels show a shift, the more of its usual confidence the model must have kept."""
        if self.separation is None:
            needed = 0.9 if self.suspect else 0
        else:
            needed = 1.2 - 0.4 * self.separation / (3 if self.suspect else 1)
            needed = needed if plainly or self.suspect else min(needed, 0.6)
        return self.is_far_surer(surer) or self.confidence(logits) >= needed * self.usual.confidence

    def is_far_surer(self, surer: float) -> bool:
        return surer >= _FAR_SURER

    def is_urgent(self, unadapted: Signals) -> bool:
        """Whether to filter before any trial. One of a few classes may have a spectrum of its own,
        so such a stream must look unfamiliar first."""
        score = float(self.finding.score(unadapted).median())
        return not self.suspect and (self.usual.interchangeable or score > self.normal_scores[1])

    def effect(self, remedy: Remedy, surer: float, rise: float) -> Effect:
        """`surer` is the ratio of the confidences, and `rise` the change of the median score."""
        effect = (_of_a_filter if remedy.suits_any_mix else self._of_layers)(surer, rise)
        return "helps" if effect == "cures" and self.suspect else effect

    def _of_layers(self, surer: float, rise: float) -> Effect:
        """Aligned vectors of one class look like those of many, but less familiar. A wrecked image
        model may find one class familiar in everything, so its scores may rise."""
        if surer <= _SURER or (rise >= _SLIGHT and self.separation is None):
            return "none"
        return "cures" if rise < -2 * _SLIGHT else "helps"


def _of_a_filter(surer: float, rise: float) -> Effect:
    # Rows that a shift has made all alike can pass for one class, so their scores were low.
    revives = surer > _REVIVED and rise < 5 * _SLIGHT
    if revives or rise < -_SLIGHT or (surer >= _FAR_SURER and rise < 0):
        return "cures"
    return "helps" if rise <= 0 or (rise < _SLIGHT and surer > _LESS_SURE) else "none"
