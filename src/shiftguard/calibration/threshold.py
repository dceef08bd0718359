"""Conformal p-values, and a threshold that holds for the calibration sample at hand.

The k-th largest of n calibration scores is exceeded by a share of normal inputs that follows
Beta(k, n + 1 − k), or a smaller share where scores tie (Vovk, arXiv 1209.2673). So that share is at
most α with probability P(Binomial(n, α) ≥ k), and we take the largest k that makes this certain
enough.
"""

import math
from typing import Self

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor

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
        return int((bdtrc(np.arange(rows), rows, self.false_alarms) >= self.certainty).sum())

    def __str__(self) -> str:
        return (
            f"at most {100 * self.false_alarms:g}% false alarms "
            f"with {100 * self.certainty:g}% certainty"
        )


class Threshold(Part, tag="threshold"):
    scores: Tensor  # [rows]: the calibration scores, ascending
    rank: int

    @classmethod
    def fit(cls, scores: Tensor, promise: Promise) -> Self:
        return cls(scores.sort().values, promise.rank(len(scores)))

    @property
    def p_value(self) -> float:
        """A row is unknown when its p-value is at most this."""
        return self.rank / (len(self.scores) + 1)

    @property
    def score(self) -> float:
        """A row is unknown when its score is above this."""
        return float(self.scores[-self.rank])

    def forward(self, score: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's p-value, and whether it is unknown."""
        if torch.compiler.is_exporting():  # ONNX has no binary search
            as_high = (self.scores >= score[:, None]).sum(1)
        else:
            as_high = len(self.scores) - torch.searchsorted(self.scores, score.contiguous())
        return (as_high + 1).double() / (len(self.scores) + 1), as_high < self.rank
