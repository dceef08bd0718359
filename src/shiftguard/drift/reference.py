"""What the drift monitor knows of the calibration data."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from shiftguard.drift.betting import Array, Bets, usual_bets
from shiftguard.drift.by_class import ClassTests
from shiftguard.drift.coverage import Coverage
from shiftguard.drift.projection import CLASS, STATISTICS
from shiftguard.drift.repeats import RepeatFilter
from shiftguard.parts import HostPart


class DriftReference(HostPart, tag="drift-reference"):
    """Its parts have seen no stream. Each monitor works on copies of them."""

    bets: Bets
    repeats: RepeatFilter
    class_spread: Tensor  # [bets]: how much a bet's mean payoff differs between classes
    class_counts: Tensor  # [classes]: of the predictions
    calm: Tensor  # [2, statistics]: mean and deviation over rows with a score below the median
    median_score: float
    high_score: float  # 3% of the calibration rows score higher
    class_tests: ClassTests | None = None
    coverage: Coverage | None = None
    seen: Tensor | None = None  # the digests of the held-out rows, ascending

    @classmethod
    def fit(cls, rows: Array, labels: Array, classes: int, repeats: RepeatFilter) -> Self:
        """`rows` are the observations of independent calibration rows."""
        statistics, predicted = rows[:, STATISTICS], rows[:, CLASS].astype(int)
        bets = Bets.on(statistics, usual_bets(statistics.shape[1]))
        _, label, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        means = np.zeros((len(sizes), len(bets.signs)))
        np.add.at(means, label, bets.paid(statistics) / sizes[label, None])
        median = float(np.median(statistics[:, 0]))
        calm = statistics[statistics[:, 0] <= median]
        by_class = ClassTests(torch.tensor(statistics).float(), torch.from_numpy(predicted))
        return cls(
            bets,
            repeats,
            torch.from_numpy(means.std(0)),
            torch.from_numpy(np.bincount(predicted, minlength=classes)),
            torch.from_numpy(np.stack([calm.mean(0), calm.std(0) + 1e-12])),
            median,
            float(np.quantile(statistics[:, 0], 0.97)),
            by_class if classes > 1 else None,
        )

    def has_seen(self, digests: Array) -> Array:
        """Held-out rows say nothing of drift, and those that were fitted on score too low."""
        if self.seen is None:
            return np.zeros(len(digests), dtype=bool)
        seen = self.seen.numpy()
        found: Array = seen[np.searchsorted(seen, digests) % len(seen)] == digests
        return found


def rows_for_one(observed: Array, group: Array) -> float:
    """How many rows of a group are worth one independent row: the design effect of the statistic
    that groups share most, from an analysis of variance."""
    values = observed[:, STATISTICS]
    _, index, sizes = np.unique(group, return_inverse=True, return_counts=True)
    if 1.2 * len(sizes) > len(values) or len(sizes) < 2:
        return 1.0
    means = np.zeros((len(sizes), values.shape[1]))
    np.add.at(means, index, values / sizes[index, None])
    within = ((values - means[index]) ** 2).sum(0) / (len(values) - len(sizes))
    varies = values.var(0) > 0
    shared = np.quantile(1 - within[varies] / values.var(0)[varies], 0.9) if varies.any() else 0
    # Rows of one class in a row would look like a change of the class mix.
    pairs = np.unique(np.column_stack([index, observed[:, CLASS]]), axis=0, return_counts=True)[1]
    shares = np.unique(observed[:, CLASS], return_counts=True)[1] / len(values)
    agreement, chance = pairs @ (pairs - 1) / (sizes @ (sizes - 1)), shares @ shares
    shared = max(shared, float(agreement - chance) / max(float(1 - chance), 1e-9))
    return float(1 + max(0, shared) * (sizes @ sizes / len(values) - 1))
