"""Does the false-alarm promise reach the classes that the stream has now?

The promise is made for the calibration data's mix of classes. A CUSUM finds when the latest rows
crowd into a few. Such rows are outside the promise if those classes have too few calibration rows
or too many flags among them, or if the stream itself shows too many flags.
"""

from typing import Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from shiftguard.drift.betting import Array
from shiftguard.parts import HostPart, streaming

_WINDOW = 32
_SKEW = (4.0, 14.0, 18.0)  # nats at which it ends, at which it begins, and at most
_EXCESS = (1.0, 5.0, 8.0)  # the same, in flags beyond the promised share


class Coverage(HostPart, tag="coverage"):
    shares: Tensor  # [classes]: the usual mix
    covered: Tensor  # [classes]
    toll: float  # for each row: what the error of `shares` could explain
    false_alarms: float

    skew: float = streaming(0.0)
    skewed: bool = streaming(False)
    excess: float = streaming(0.0)
    excessive: bool = streaming(False)
    void: bool = streaming(False)  # the latest rows are outside the promise
    since: int = streaming(0)  # the position at which the skew began

    @classmethod
    def fit(cls, counts: Array, covered: Tensor, false_alarms: float) -> Self:
        """The classes that were not seen share what those seen once have (Good and Turing)."""
        rows, unseen = counts.sum(), counts == 0
        missing = ((counts == 1).sum() + 1) / (rows + 2) * unseen.any()
        shares = np.where(unseen, missing / max(1, unseen.sum()), counts / rows * (1 - missing))
        toll = min(1.0, float((~unseen).sum() + 5) / rows) + 0.02
        return cls(torch.from_numpy(shares), covered, toll, false_alarms)

    def update(self, classes: Array, flagged: Array, positions: Array) -> None:
        """`classes` end with those of the new rows."""
        new, shares = len(positions), self.shares.numpy()
        padded = np.concatenate([np.full(_WINDOW, -1), classes])[-new - _WINDOW :]
        recent = (sliding_window_view(padded[:-1], _WINDOW) == classes[-new:, None]).mean(1)
        gains = np.log(0.5 + 0.5 * recent / shares[classes[-new:]]) - self.toll
        self.skew, self.skewed, start = _cusum(self.skew, self.skewed, gains, _SKEW)
        if start is not None and not self.void:
            self.since = int(positions[start])
        if not self.skewed:
            self.excess, self.excessive, self.void = 0.0, False, False
            return
        beyond = flagged - 1.1 * self.false_alarms
        self.excess, self.excessive, _ = _cusum(self.excess, self.excessive, beyond, _EXCESS)
        uncovered = ~self.covered.numpy()
        share = uncovered[classes[-_WINDOW:]].mean()
        self.void = bool(self.excessive or share > min(0.5, shares @ uncovered + 0.15))


def _cusum(
    lead: float, raised: bool, gains: Array, levels: tuple[float, float, float]
) -> tuple[float, bool, int | None]:
    """The lead after the rows, whether it is raised, and the row of its last restart from 0."""
    path = np.concatenate([[-lead], gains.cumsum()])
    lowest, (end, begin, most) = int(path.argmin()), levels
    lead = min(float(path[-1] - path[lowest]), most)
    return lead, lead > (end if raised else begin), lowest - 1 if lowest else None
