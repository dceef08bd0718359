"""Re-centring, as far as label-free signs show that it is safe.

Taking a stream's mean away also takes away whatever its classes have in common. That is nothing on
a balanced stream, and the answer itself on a stream of one class.
"""

import math
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from shiftguard.core import Reference, Signals
from shiftguard.drift.class_mix import mix_distances
from shiftguard.parts import Part

_MANY_CLASSES = 100
# Skews (see `SourceStatistics.skew`) from which re-centring is scaled down, and at which it is off.
_SKEWS, _STRICT_SKEWS = (0.26, 0.36), (0.16, 0.24)
_BALANCED_SKEW = 0.15
# Among many classes: the share of confidence that centring leaves, from a skewed to a fair stream.
_CONFIDENCE_KEPT = (0.70, 0.76)


def _relative(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)


def confidence(logits: Tensor) -> float:
    return float(logits.softmax(1).amax(1).mean())


def _ramp(value: float, low: float, high: float) -> float:
    return min(1, max(0, (value - low) / (high - low)))


class Centring(Part, tag="centring"):
    shift: Tensor  # [width]
    gain: Tensor  # [classes]
    offset: Tensor  # [classes]

    def forward(self, signals: Signals) -> Signals:
        logits = signals.z + self.gain * _relative(signals.z) + self.offset
        return replace(signals, features=signals.features - self.shift, logits=logits)

    def scaled(self, strength: float) -> "Centring":
        return Centring(strength * self.shift, strength * self.gain, strength * self.offset)


class SourceStatistics(Part, tag="source-statistics"):
    """What normal data looks like."""

    mean: Tensor  # [width]
    logits: Tensor  # [classes]: their mean
    classes: Tensor  # [classes]: counts of the predictions
    spread: float  # the summed variance of the logits
    spread_within: float | None  # the same within one class, if there are rows enough to tell
    interchangeable: bool  # many classes, about equally common

    @classmethod
    def of(cls, data: Reference) -> Self:
        logits = data.sample(4096).map(lambda signals: signals.z)
        relative, predicted = _relative(logits), logits.argmax(1)
        counts, (rows, classes) = predicted.bincount(minlength=logits.shape[1]), logits.shape
        spread = float(relative.var(0, correction=0).sum())
        within = None
        _, seen, sizes = predicted.unique(return_inverse=True, return_counts=True)
        if rows >= 5 * len(sizes):
            sums = relative.new_zeros(len(sizes), classes).index_add_(0, seen, relative)
            within = float((relative - (sums / sizes[:, None])[seen]).square().sum()) / rows
        agreement = float((counts * (counts - 1)).sum()) / max(1, rows * (rows - 1))
        even = classes >= _MANY_CLASSES and agreement < 2 / classes
        return cls(data.mean(), logits.mean(0), counts, spread, within, even)

    def centring(self, window: Signals) -> Centring:
        """Moves the window's mean to the usual one."""
        shift, mean = window.features.mean(0) - self.mean, window.z.mean(0)
        if not self.interchangeable:
            return Centring(shift, torch.zeros_like(mean), self.logits - mean)
        # Under shift, a class whose logit swings widely wins rows of other classes. So all get one
        # mean and, halfway and as far as the rows can tell, one spread.
        spreads = _relative(window.z).std(0).clamp_min(1e-12).log()
        gain = (0.5 * len(window) / (len(window) + 32) * (spreads.mean() - spreads)).exp() - 1
        return Centring(shift, gain, self.logits.mean() - mean - gain * (mean - mean.mean()))

    def skew(self, logits: Tensor) -> float:
        """How far the latest rows' class mix is from the usual. Wrong answers scatter and hide a
        skew, so it is divided by the confidence, which stands in for the accuracy."""
        counts = self.classes.cpu().numpy()
        _, short, long = mix_distances(logits.argmax(1).cpu().numpy(), 1, counts)[:, 0] ** 2
        short -= np.linalg.norm(counts / counts.sum()) / 16  # it is there for sorted streams only
        return math.sqrt(max(short, long)) / confidence(logits[-128:])

    def strength(self, window: Signals, centring: Centring, corrected: bool) -> float:
        """From 0 to 1. A shift can also crowd the answers into a few classes. It differs from a
        skew in that centring leaves the model sure, or brings back the usual classes and spread.
        Once the stream's statistics have `corrected` the window, little is left to gain."""
        before, after = window.z[-256:], centring(window[-256:]).z
        spread, within = float(_relative(before).var(0).sum()), self.spread_within
        varied = within is not None and spread > within + 0.3 * (self.spread - within)
        kept, by_signs = confidence(after) / confidence(before), 0.0
        if not corrected and self.skew(after) < _BALANCED_SKEW:
            many = self.interchangeable
            by_signs = _ramp(kept, *_CONFIDENCE_KEPT) if many else float(varied or kept > 1.1)
        skews = _STRICT_SKEWS if corrected or self.interchangeable else _SKEWS
        return max(by_signs, 1 - _ramp(self.skew(before), *skews))
