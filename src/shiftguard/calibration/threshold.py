"""Conformal p-values, and a threshold that holds for the calibration sample at hand.

The k-th largest of n calibration scores is exceeded by a share of new inputs that follows
Beta(k, n + 1 − k), or a smaller share where scores tie (Vovk, arXiv 1209.2673). So that share is at
most α with probability P(Binomial(n, α) ≥ k), and we take the largest k that makes this certain
enough. Where rows come in groups, n is the number of equal groups that they are worth.
"""

import math
from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.calibration.class_scales import ClassScales
from shiftguard.calibration.frequent import FrequentInputs
from shiftguard.core import Signals
from shiftguard.core.signals import HEATMAP
from shiftguard.errors import require
from shiftguard.parts import Part


class Promise(Part, tag="promise"):
    """With probability `certainty`, at most a share `false_alarms` of normal inputs is flagged."""

    false_alarms: float
    certainty: float

    def __post_init__(self) -> None:
        for name in self.fields():
            value = getattr(self, name)
            require(
                isinstance(value, float) and 0 < value < 1,
                f"{name} must lie between 0 and 1 (0.05 means 5%), not {value!r}.",
            )

    @property
    def rows_needed(self) -> int:
        return math.ceil(math.log1p(-self.certainty) / math.log1p(-self.false_alarms))

    def rank(self, rows: int) -> int:
        """The k of the module's formula."""
        return int(
            (scipy.special.bdtrc(np.arange(rows), rows, self.false_alarms) >= self.certainty).sum()
        )

    def __str__(self) -> str:
        return (
            f"at most {100 * self.false_alarms:g}% false alarms "
            f"with {100 * self.certainty:g}% certainty"
        )


class Threshold(Part, tag="threshold"):
    scores: Tensor  # [rows]: the calibration scores on one scale for all classes, ascending
    rank: int
    # [rows + 1], where rows are not independent: what the scores from each on are worth
    as_high: Tensor | None = None
    scales: ClassScales | None = None
    frequent: FrequentInputs | None = None

    @classmethod
    def fit(cls, scores: Tensor, promise: Promise, weights: Tensor | None = None) -> Self:
        """`weights` add up to the number of independent rows that the scores are worth."""
        ordered, order = scores.sort()
        if weights is None or (weights == 1).all():
            return cls(ordered, promise.rank(len(scores)))
        as_high = F.pad(weights[order.cpu()].flip(0).cumsum(0).flip(0), (0, 1))
        rank = promise.rank(int(as_high[0] + 1e-6))
        return cls(ordered, rank, as_high.float().to(scores.device))

    @property
    def rows(self) -> float:
        """How many independent rows the calibration data is worth."""
        return len(self.scores) if self.as_high is None else float(self.as_high[0])

    @property
    def p_value(self) -> float:
        """A row is unknown when its p-value is at most this."""
        return self.rank / (self.rows + 1)

    @property
    def score(self) -> float:
        """A row is unknown when its scaled score is above this."""
        if self.as_high is None:
            return float(self.scores[-self.rank])
        return float(self.scores[int((self.as_high > self.rank - 1).sum()) - 1])

    def forward(self, score: Tensor, signals: Signals | None = None) -> tuple[Tensor, Tensor]:
        """Each row's p-value, and whether it is unknown."""
        if signals is not None and self.scales:
            score = self.scales(score, signals.z.argmax(1))
        if signals is not None and self.frequent:
            usual = score.minimum(self.scores[len(self.scores) // 2])
            heatmaps = signals.dense(HEATMAP) if HEATMAP in signals.extras else None
            score = torch.where(self.frequent(signals.features, heatmaps), usual, score)
        if torch.compiler.is_exporting():  # ONNX has no binary search
            below = (self.scores < score[:, None]).sum(1)
        else:
            below = torch.searchsorted(self.scores, score.contiguous())
        if self.as_high is None:
            as_high, rows = len(self.scores) - below, torch.full_like(below, len(self.scores))
        else:
            as_high, rows = self.as_high[below], self.as_high[:1]
        unknown = as_high <= self.rank - 1
        if not (score.is_cpu or score.is_cuda):  # Apple's GPUs have no float64
            as_high, rows = as_high.cpu(), rows.cpu()
        return (as_high.double() + 1) / (rows.double() + 1), unknown
