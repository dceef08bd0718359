"""A test that may be looked at after every row: betting against the calibration sample.

Each statistic is cut into bins at order statistics of its n calibration values. If the stream is
exchangeable with those, the bins' true probabilities are Dirichlet, so the next row's bin follows a
Pólya urn that starts with the calibration rows and takes in the stream. Then for any payoff L,

    e = L(the row's bin) / the urn's mean of L

has expectation 1 given the past, exactly, however small n is. Wealth that is split over bets and
over starting rows, and multiplied by e at each row, is a martingale; by Ville's inequality it ever
reaches 1/α with probability at most α. Dividing any e by a toll above 1 keeps that true.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor

from shiftguard.parts import Part, streaming

Array = NDArray[Any]
_EDGES = np.array([0.07, 0.15, 0.3, 0.5, 0.7, 0.85, 0.93, 0.97, 0.99])
_START_ROWS = 500  # starting rows get stakes that fall as (row + this)^(−3/2)
LEAD_CAP = 18.0  # so that a long drift does not outlast its end


class Bet(NamedTuple):
    statistic: int
    sign: float  # −1 bets that it falls
    payoff: Callable[[Array], Array]  # of a bin's normal score; it must not decrease
    stake: float


class Bets(Part, tag="bets"):
    statistics: Tensor  # [bets]
    signs: Tensor  # [bets]
    edges: Tensor  # [bets, bins − 1]
    payoffs: Tensor  # [bets, bins], with mean 1 over the calibration rows
    log_stakes: Tensor  # [bets]
    calibration_rows: int

    rows: int = streaming(0)
    urn_rows: int = streaming(0)
    urn_payoffs: Tensor | None = streaming()  # [bets]: summed over the stream's rows in the urn
    log_wealth: Tensor | None = streaming()  # [bets]
    leads: Tensor | None = streaming()  # [bets]: the gain since each bet's lowest point (CUSUM)
    lead_starts: Tensor | None = streaming()  # [bets]: where in the stream that was

    @classmethod
    def on(cls, calibration: Array, bets: Sequence[Bet]) -> Self:
        """`calibration` is [rows, statistics]."""
        rows, (statistics, signs, payoffs, stakes) = len(calibration), zip(*bets, strict=True)
        ranks = np.unique(np.round(_EDGES * (rows + 1)).astype(int).clip(1, rows))
        edges = np.sort(calibration[:, statistics] * signs, 0)[ranks - 1].T
        bounds = np.r_[0, ranks, rows + 1] / (rows + 1)
        table = np.stack(
            [payoff(scipy.special.ndtri((bounds[1:] + bounds[:-1]) / 2)) for payoff in payoffs]
        )
        table /= table @ np.diff(bounds)[:, None]
        fields = (statistics, signs, edges, table, np.log(np.divide(stakes, sum(stakes))))
        first, second, third, fourth, fifth = (torch.tensor(np.array(x)) for x in fields)
        return cls(first, second, third, fourth, fifth, rows)

    def paid(self, values: Array) -> Array:
        """L, as [rows, bets]. A tie falls in the lower bin, against the bet."""
        signed = values[:, self.statistics.numpy()] * self.signs.numpy()
        bins = (signed[:, :, None] > self.edges.numpy()).sum(2)
        payoffs: Array = self.payoffs.numpy()[np.arange(bins.shape[1]), bins]
        return payoffs

    def play(self, values: Array, tolls: Array, positions: Array) -> tuple[Array, Array]:
        """The log of the total wealth, and the largest lead, after each row."""
        paid, count = self.paid(values), np.arange(len(values))
        urn, wealth, leads, starts = self._state(positions[0])
        in_urn = urn + paid.cumsum(0)
        prior = self.calibration_rows + 1
        expected = (prior + in_urn - paid) / (prior + self.urn_rows + count)[:, None]
        gains = np.log(paid / expected / tolls)
        gained = gains.cumsum(0)

        unstaked = (1 + (self.rows + np.arange(len(values) + 1)) / _START_ROWS) ** -0.5
        joining = np.log(-np.diff(unstaked))[:, None] + self.log_stakes.numpy() - (gained - gains)
        wealth = gained + np.logaddexp(wealth, np.logaddexp.accumulate(joining, 0))

        path = np.vstack([-leads, gained])
        lowest, new_leads = path.argmin(0), (path - np.minimum.accumulate(path, 0))[1:]
        self.lead_starts = torch.from_numpy(np.where(lowest, positions[lowest - 1] + 1, starts))
        self.leads = torch.from_numpy(new_leads[-1].clip(max=LEAD_CAP))
        self.urn_payoffs, self.log_wealth = torch.tensor(in_urn[-1]), torch.tensor(wealth[-1])
        self.rows, self.urn_rows = self.rows + len(values), self.urn_rows + len(values)
        return np.logaddexp.reduce(wealth, 1), new_leads.max(1)

    @property
    def leader_start(self) -> int:
        """Where the bet with the largest lead began to win."""
        assert self.leads is not None and self.lead_starts is not None
        return int(self.lead_starts[self.leads.argmax()])

    def empty_urn(self) -> None:
        """Once the test has rejected, drifted rows must not become the reference."""
        self.urn_rows, self.urn_payoffs = 0, None

    def _state(self, position: int) -> list[Array]:
        fields = (self.urn_payoffs, self.log_wealth, self.leads, self.lead_starts)
        return [
            np.full(len(self.signs), initial) if field is None else field.numpy()
            for field, initial in zip(fields, (0.0, -np.inf, 0.0, position), strict=True)
        ]


def all_move(by: float) -> Callable[[Array], Array]:
    """The likelihood ratio of a normal score that has moved `by` deviations."""
    return lambda z: np.exp(by * z - by**2 / 2)


def usual_bets(statistics: int) -> list[Bet]:
    """Half of the wealth is on higher scores, and half on a move of any statistic."""

    def some_move(share: float, by: float) -> Callable[[Array], Array]:
        return lambda z: 1 - share + share * all_move(by)(z)

    on_score = (some_move(0.1, 1.8), some_move(0.1, 1.8), some_move(0.3, 2), all_move(0.4))
    return [Bet(0, 1.0, payoff, 1 / len(on_score)) for payoff in on_score] + [
        Bet(statistic, sign, all_move(by), 1 / (4 * statistics))
        for statistic in range(statistics)
        for sign in (1.0, -1.0)
        for by in (0.5, 1.0)
    ]
