"""Rows that repeat a recent one. A few are no fresh evidence; very many are a frozen source."""

from typing import NamedTuple, Self

import numpy as np
import scipy
import torch
from torch import Tensor

from shiftguard.drift.betting import Array
from shiftguard.drift.projection import AXES_FROM, LENGTH, SCORE, SKETCH
from shiftguard.parts import HostPart, streaming

WINDOW = 512  # rows in which a near-copy is recognised
FROZEN_ROWS = 150  # copies of one input in that window
_RUN = 8  # rows in which a looser likeness, as in video, is recognised too
_RUN_SHARES = (0.05, 0.3)  # of the usual squared distance; images have a sketch to confirm it
_COPY_SHARE = 0.2  # of the first of those
_SAME_LAYOUT = 0.5
_HUDDLE = 64  # rows; if half of so many are near one, the features have collapsed or stand still
_LOOP_COPIES, _LOOP_ROWS = 32, 200  # fewer exact copies will do, if they keep coming for this long
_GOLDEN = (5**0.5 - 1) / 2
_SCENE = 16  # rows against which a step from one row to the next is measured


class Repeats(NamedTuple):
    fresh: Array  # [rows]
    frozen_since: int | None  # the first of the many copies of one of these rows


class RepeatFilter(HostPart, tag="repeat-filter"):
    """Distances are those of the features along the axes, which a shift leaves as they are."""

    log_length: float  # the usual one
    run_distances: list[float]  # squared; without and with a sketch
    far_distance: float = 0.0  # squared; for rows that are further apart in the stream
    limits: Tensor | None = None  # [2, 2]: a score or log length outside these is never a repeat
    frequent: Tensor | None = None  # [inputs, 1 + axes]
    frequent_shares: Tensor | None = None  # [inputs]
    stride: float = 1.0  # rows that are worth one independent row, where they come in groups
    step_distance: float = 0.0  # squared; the longest step between two frames of a moving scene
    huddled_layout: float = _SAME_LAYOUT  # squared; different inputs are hardly ever nearer
    chance_share: float = 0.0  # the most that an input may have, if held_out did not show it often

    recent: Tensor | None = streaming()  # the latest observations, each with its position
    recent_digests: Tensor | None = streaming()
    moving: float = streaming(0.35)  # the recent share of rows that continue a scene
    next_counted: float = streaming(0.0)  # position

    @classmethod
    def fit(cls, observed: Array, stride: float, frequent: Array, shares: Tensor) -> Self:
        """`observed` are independent rows, and `frequent` one row of each frequent input."""
        log_length = float(observed[:, LENGTH].mean())
        distances = scipy.spatial.distance.pdist(
            _points(observed[:1000], log_length), "sqeuclidean"
        )
        distances = distances if len(distances) else np.zeros(1)
        usual = np.median(distances)
        runs = [float(min(x * usual, np.quantile(distances, x / 25))) for x in _RUN_SHARES]
        far = float(min(0.09 * usual, np.quantile(distances, 0.02 / WINDOW) / 2))
        step = float(min(usual / 2, np.quantile(distances, 0.05)))
        low, high = (f(observed[:, [SCORE, LENGTH]], 0) for f in (np.min, np.max))
        margin = (high - low) / 2 + 1e-3
        limits = torch.from_numpy(np.stack([low - margin, high + margin]))
        points = torch.from_numpy(_points(frequent, log_length)) if len(shares) else None
        layouts = np.r_[
            scipy.spatial.distance.pdist(observed[:1000, SKETCH], "sqeuclidean"), _SAME_LAYOUT
        ]
        layout = float(min(_SAME_LAYOUT, np.quantile(layouts, 0.5 / WINDOW) + 1e-9))
        return cls(log_length, runs, far, limits, points, shares, stride, step, layout)

    def update(self, values: Array, positions: Array, digests: Array, step: float) -> Repeats:
        """Each of the finite `values` stands for `step` rows of the stream."""
        rows = np.column_stack([values, positions])
        rows = rows if self.recent is None else np.vstack([self.recent.numpy(), rows])
        self.recent = torch.from_numpy(rows[-WINDOW:].copy())
        points, new = _points(rows[:, :-1], self.log_length), slice(len(rows) - len(values), None)
        apart = _squared_distances(points[new], points)
        continues = self._continue_a_scene(apart, rows)
        ago = np.arange(len(rows))[new, None] - np.arange(len(rows))
        run, copy = self.run_distances[bool(values[:, SKETCH].any())], self._copy_distance
        # Few pairs are near at all, so the rest is worked out for those alone.
        own, other = np.nonzero((apart <= max(run, self.far_distance)) & (ago > 0))
        apart, ago = apart[own, other], ago[own, other]
        # Heavy corruption makes the features of different images alike, but not their layout.
        # Where the features tell no rows apart, the layout alone must.
        huddled = 2 * np.bincount(own[ago <= _HUDDLE], minlength=len(values)) >= _HUDDLE
        layouts = ((values[own, SKETCH] - rows[other, SKETCH]) ** 2).sum(1)
        alike = layouts < np.where(huddled[own], self.huddled_layout, _SAME_LAYOUT)
        repeats = alike & (apart < np.where(ago <= _RUN, run, max(copy, self.far_distance)))
        fresh = np.bincount(own[repeats], minlength=len(values)) == 0
        fresh &= ~continues
        if self.limits is not None:
            low, high = self.limits.numpy()
            fresh |= ((values[:, [SCORE, LENGTH]] < low) | (values[:, [SCORE, LENGTH]] > high)).any(
                1
            )

        expected = self._expected_shares(points[new])
        copies = (apart <= np.where(alike | (expected[own] > 0), copy, copy / 4)) & (
            positions[own] - rows[other, -1] < WINDOW
        )
        counts = (np.bincount(own[copies], minlength=len(values)) + 1) * step
        in_a_row = np.bincount(own[copies & (ago * step < FROZEN_ROWS)], minlength=len(values))
        frozen = counts >= FROZEN_ROWS + 1.25 * WINDOW * expected
        frozen |= (expected < 0.8) & ((in_a_row + 1) * step >= FROZEN_ROWS)
        since = int(rows[other[copies & frozen[own]], -1].min()) if frozen[own].any() else None
        looping = self._looping_since(digests, rows[:, -1], expected, step)
        since = looping if since is None else since
        return Repeats(self._thinned(fresh & (expected == 0), positions), since)

    def _continue_a_scene(self, apart: Array, rows: Array) -> Array:
        """In video, a row is much nearer to the one before it than to the others. That counts only
        while most rows are: a shift, too, brings a few rows close together."""
        at = np.arange(len(rows) - len(apart), len(rows))
        steps = apart[np.arange(len(at)), at - 1]
        near = (at > 0) & (steps < self.step_distance)
        near &= ((rows[at, SKETCH] - rows[at - 1, SKETCH]) ** 2).sum(1) < _SAME_LAYOUT
        for row in np.flatnonzero(near & (at >= _SCENE)):
            before = apart[row, max(0, at[row] - 4 * _SCENE) : at[row]]
            near[row] = 2 * steps[row] < np.quantile(before, 0.75)
        moving, continues = self.moving, []
        for is_near in near.tolist():
            moving += 0.1 * (is_near - moving)
            continues.append(is_near and moving > 0.4)
        self.moving = moving
        return np.array(continues)

    def _looping_since(
        self, digests: Array, positions: Array, expected: Array, step: float
    ) -> int | None:
        """Finds one frozen source among several, or a loop of a few inputs."""
        old = digests[:0] if self.recent_digests is None else self.recent_digests.numpy()
        every = np.concatenate([old, digests])
        self.recent_digests = torch.from_numpy(every[-WINDOW:].copy())
        if len(np.unique(every)) + _LOOP_COPIES / step > len(every) + 1:
            return None
        positions = positions[-len(every) :]
        ago = positions[-len(digests) :, None] - positions
        same = (digests[:, None] == every) & (ago >= 0) & (ago < WINDOW)
        allowed = _LOOP_COPIES + WINDOW * (2 * expected + self.chance_share)
        looping = (same.sum(1) * step >= allowed) & ((ago * same).max(1) >= _LOOP_ROWS)
        return int(positions[same[looping].any(0)].min()) if looping.any() else None

    @property
    def _copy_distance(self) -> float:
        return _COPY_SHARE * self.run_distances[0]

    def _expected_shares(self, points: Array) -> Array:
        """Of the held-out data, for the rows that are one of its frequent inputs, and else 0."""
        if self.frequent is None or self.frequent_shares is None:
            return np.zeros(len(points))
        same = _squared_distances(points, self.frequent.numpy()) <= self._copy_distance + 1e-9
        shares: Array = same @ self.frequent_shares.numpy()
        return shares

    def _thinned(self, fresh: Array, positions: Array) -> Array:
        for row in np.flatnonzero(fresh) if self.stride > 1 else ():
            fresh[row] = positions[row] >= self.next_counted
            if fresh[row]:
                # Uneven gaps, so that they cannot keep step with a pattern such as two speakers.
                self.next_counted = float(
                    positions[row] + self.stride * (0.5 + positions[row] * _GOLDEN % 1) - 0.5
                )
        return fresh


def _points(observed: Array, log_length: float) -> Array:
    length = np.exp(observed[:, LENGTH, None] - log_length)
    return np.hstack([length, observed[:, AXES_FROM:] * length])


def _squared_distances(first: Array, second: Array) -> Array:
    origin = first[0]  # so that the expanded square does not cancel
    first, second = first - origin, second - origin
    # Not `@`, after which the threads of numpy's BLAS spin on, and take the model's cores.
    products = np.einsum("ik,jk->ij", first, second)
    squares: Array = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * products
    return squares
