"""How far the classes of a stream's latest rows are from the usual mix."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shiftguard.drift.betting import Array

# The short window notices a run of one class at once, and the long one a mild lasting change.
WINDOWS = (8, 32, 128)
HISTORY = 2 * WINDOWS[-1]


def mix_distances(
    classes: Array, new_rows: int, counts: Array, windows: Sequence[int] = WINDOWS
) -> Array:
    """[windows, new rows]: ‖recent mix − usual mix‖ at each of the last `new_rows` of `classes`.

    The square is estimated without bias from how often two nearby rows agree, and what chance alone
    would give is taken off, so that a shuffled stream mostly reads 0.
    """
    usual = counts / counts.sum()
    agreement, shares = usual @ usual, usual[classes]
    noise = np.sqrt(max(agreement - 2 * (usual**3).sum() + agreement**2, 0))
    distances = []
    for window in windows:
        span = new_rows + 2 * window
        missing = np.zeros(max(0, span - len(classes)), dtype=int)
        recent = np.concatenate([missing - 1, classes[-span:]])
        share = np.concatenate([missing, shares[-span:]])
        before = sliding_window_view(recent[:-1], window)
        pairs = np.minimum(np.arange(window, span) - len(missing), window).clip(0)
        terms = (before == recent[window:, None]).sum(1) * (recent[window:] >= 0)
        terms = terms - _sums(share[:-1], window) + pairs * (agreement - share[window:])
        counted = np.maximum(_sums(pairs, window)[1:], window)
        excess = (
            _sums(terms, window)[1:] / counted - 2 * noise / np.sqrt(counted) - 1 / counts.sum()
        )
        distances.append(np.sqrt(excess.clip(0, 1)))
    return np.stack(distances)


def _sums(values: Array, window: int) -> Array:
    running = np.concatenate([[0], values.cumsum()])
    sums: Array = running[window:] - running[:-window]
    return sums
