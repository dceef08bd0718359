"""Evening out a score over the lengths of texts, since that of a short one is noisier."""

from typing import Self

import torch
from torch import Tensor

from shiftguard.parts import Part

_RARE = 0.025  # the share of the normal texts, at either end, whose lengths count as not seen
_FEWEST_ROWS = 8


class LengthScale(Part, tag="length-scale"):
    """The score's mean and the log of its spread are linear in x = 1/√length."""

    shortest: int
    longest: int
    centre: float = 0.0  # of x
    level: float = 0.0
    slope: float = 0.0
    widening: float = 0.0

    @classmethod
    def of(cls, seen: Tensor, lengths: Tensor, scores: Tensor, power: float) -> Self:
        """`seen` are the lengths of all normal texts. The others are of some that were set aside.

        A few rows hardly show the tail, so the spread is expected to grow as that `power` of x.
        """
        scale = cls(*usual_range(seen))
        usual = scale.covers(lengths)
        if usual.sum() < _FEWEST_ROWS or len(lengths[usual].unique()) < 2:
            return scale
        x, scores = lengths[usual].double().rsqrt(), scores[usual].double()
        scale.centre, scale.level, x = float(x.mean()), float(scores.mean()), x - x.mean()
        scale.slope = _slope(x, scores, 0, float(scores.std()) / scale.centre)
        spread = (scores - scale.level - scale.slope * x).abs()
        spread = spread / spread.mean().clamp_min(1e-12)
        scale.widening = _slope(x, spread, power / scale.centre, 0.2 / scale.centre)
        return scale

    def covers(self, lengths: Tensor, slack: float = 1) -> Tensor:
        return (lengths * slack >= self.shortest) & (lengths <= self.longest * slack)

    def forward(self, scores: Tensor, lengths: Tensor) -> Tensor:
        if not (self.slope or self.widening):
            return scores
        x = lengths.to(scores).clamp(self.shortest, self.longest).rsqrt() - self.centre
        return self.level + (scores - self.level - self.slope * x) * (-self.widening * x).exp()


def usual_range(lengths: Tensor) -> tuple[int, int]:
    ordered, rare = torch.sort(lengths).values, int(_RARE * len(lengths))
    return max(1, int(ordered[rare])), max(1, int(ordered[-1 - rare]))


def _slope(x: Tensor, y: Tensor, expected: float, doubt: float) -> float:
    """By least squares on a centred x, with a normal prior of that mean and deviation."""
    slope = (x * y).sum() / x.square().sum()
    variance = (y - slope * x).var() / x.square().sum()
    return float(expected + (slope - expected) * doubt**2 / (doubt**2 + variance + 1e-30))
