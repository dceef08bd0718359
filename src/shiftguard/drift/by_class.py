"""Is a class that has become common still what it was?

A new class that the model takes for a known one looks like a change of the class mix, which the
monitor's own bets forgive. So the rows of such a class are also bet against the calibration rows
of that class alone. Whether a class is tested depends on earlier rows only, and the stakes of all
tests add up to 1, so their wealth is a martingale too.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shiftguard.drift.betting import Array, Bet, Bets, all_move, usual_bets
from shiftguard.drift.projection import CLASS, STATISTICS
from shiftguard.parts import HostPart, streaming

_WINDOW = 128
_AT_ONCE, _KEPT = 3, 12
_LEAST_ROWS = 3
# For each row. Those of other classes that a class attracts come and go with the mix.
_TOLL = 0.08


class Result(NamedTuple):
    log_wealth: float = -np.inf  # the highest over these rows
    lead: float = 0.0
    since: int = 0


class ClassTests(HostPart, tag="class-tests"):
    statistics: Tensor  # [calibration rows, statistics]
    predicted: Tensor  # [calibration rows]

    # By class: the log of the stake, the suspected direction, and the bets.
    tests: dict[int, tuple[float, Tensor, Bets]] = streaming({})
    opened: int = streaming(0)

    def play(self, rows: Array, positions: Array) -> Result:
        """`rows` are the latest observations, which end with the new ones at `positions`."""
        earlier, new = rows[: -len(positions)][-_WINDOW:], rows[-len(positions) :]
        results = [Result()]
        for label in self._common(earlier[:, CLASS].astype(int)):
            if (own := new[:, CLASS] == label).any():
                stake, direction, bets = self._test(label, earlier)
                values = _with_projection(new[own, STATISTICS], direction.numpy())
                wealth, leads = bets.play(values, np.exp([_TOLL]), positions[own])
                results.append(Result(stake + wealth.max(), leads[-1], bets.leader_start))
        best = max(results, key=lambda result: result.lead)
        return best._replace(log_wealth=max(result.log_wealth for result in results))

    def empty_urns(self) -> None:
        for *_, bets in self.tests.values():
            bets.empty_urn()

    def _common(self, earlier: Array) -> list[int]:
        predicted = self.predicted.numpy()
        size = max(predicted.max(), earlier.max(initial=0)) + 1
        usual, found = (np.bincount(x, minlength=size) for x in (predicted, earlier))
        expected = usual * len(earlier) / len(predicted)
        excess = (found - expected - 3 * np.sqrt(expected) - 3) * (usual >= _LEAST_ROWS)
        return [int(label) for label in np.argsort(-excess)[:_AT_ONCE] if excess[label] > 0]

    def _test(self, label: int, earlier: Array) -> tuple[float, Tensor, Bets]:
        tests = dict(self.tests)
        test = tests.pop(label, None) or self._open(label, earlier)
        self.tests = dict([*tests.items(), (label, test)][-_KEPT:])
        return test

    def _open(self, label: int, earlier: Array) -> tuple[float, Tensor, Bets]:
        """Half of the wealth is on the direction in which the class's earlier rows stood out. That
        is measured against the other classes: its own rows must stay a fair reference."""
        self.opened += 1
        rows, own = self.statistics.double().numpy(), self.predicted.numpy() == label
        moved = earlier[earlier[:, CLASS] == label, STATISTICS].mean(0) - rows[~own].mean(0)
        direction = np.r_[0, 0, moved[2:]]  # the axes are clear of the class means
        values, last = _with_projection(rows[own], direction), rows.shape[1]
        wagers = usual_bets(last) + [Bet(last, 1.0, all_move(by), 1.0) for by in (1.0, 2.0)]
        bets = Bets.on(values, wagers)
        bets.log_wealth = bets.log_stakes  # as much again on a change that has already begun
        stake = -float(np.log(2 * self.opened * (self.opened + 1)))
        return stake, torch.from_numpy(direction), bets


def _with_projection(statistics: Array, direction: Array) -> Array:
    return np.column_stack([statistics, statistics @ direction])
