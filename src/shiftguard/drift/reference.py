"""What the drift monitor knows of the calibration data."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from shiftguard.drift.betting import Array, Bet, Bets
from shiftguard.drift.projection import CLASS, STATISTICS
from shiftguard.parts import HostPart

_REPEAT_SHARES = (0.05, 0.3)  # of the usual distance; images have a sketch to confirm a repeat


class DriftReference(HostPart, tag="drift-reference"):
    bets: Bets
    class_spread: Tensor  # [bets]: how much a bet's mean payoff differs between classes
    class_counts: Tensor  # [classes]: counts of the predictions
    calm: Tensor  # [2, statistics]: mean and deviation over rows with a score below the median
    median_score: float
    high_score: float  # 3% of normal rows score higher
    repeat_distances: list[float]  # squared, along the axes; without and with a sketch

    @classmethod
    def fit(cls, observed: Tensor, labels: Tensor, classes: int) -> Self:
        rows = observed.cpu().double().numpy()
        statistics = rows[:, STATISTICS]
        bets = Bets.on(statistics, _bets(statistics.shape[1]))
        _, label, sizes = np.unique(labels.cpu().numpy(), return_inverse=True, return_counts=True)
        means = np.zeros((len(sizes), len(bets.signs)))
        np.add.at(means, label, bets.paid(statistics) / sizes[label, None])
        median = float(np.median(statistics[:, 0]))
        calm = statistics[statistics[:, 0] <= median]
        axes = torch.from_numpy(statistics[:1000, 2:])
        distances = (
            torch.pdist(axes).square().numpy() if axes.numel() and len(axes) > 1 else np.zeros(1)
        )
        typical = np.median(distances)
        repeats = (min(x * typical, np.quantile(distances, x / 25)) for x in _REPEAT_SHARES)
        return cls(
            bets,
            torch.from_numpy(means.std(0)),
            torch.from_numpy(np.bincount(rows[:, CLASS].astype(int), minlength=classes)),
            torch.from_numpy(np.stack([calm.mean(0), calm.std(0) + 1e-12])),
            median,
            float(np.quantile(statistics[:, 0], 0.97)),
            list(map(float, repeats)),
        )


def _bets(statistics: int) -> list[Bet]:
    """Half of the wealth is on higher scores, and half on a move of any statistic."""

    def all_move(by: float) -> Callable[[Array], Array]:
        return lambda z: np.exp(by * z - by**2 / 2)

    def some_move(share: float, by: float) -> Callable[[Array], Array]:
        return lambda z: 1 - share + share * all_move(by)(z)

    on_score = (some_move(0.1, 1.8), some_move(0.1, 1.8), some_move(0.3, 2), all_move(0.4))
    return [Bet(0, 1.0, payoff, 1 / len(on_score)) for payoff in on_score] + [
        Bet(statistic, sign, all_move(by), 1 / (4 * statistics))
        for statistic in range(statistics)
        for sign in (1.0, -1.0)
        for by in (0.5, 1.0)
    ]
