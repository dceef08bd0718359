"""How well scores tell unknown rows from known ones. Higher scores mean more unknown."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shiftguard.errors import require

Array = NDArray[np.floating[Any]]
_RESAMPLED_VALUES = 2**21


class Curve:
    """Counts of known and unknown rows at each distinct score, highest first.

    A leading axis holds resamples, so that a bootstrap sorts nothing twice.
    """

    def __init__(self, known: Array, unknown: Array) -> None:
        self.known, self.unknown = known, unknown
        self.known_flagged, self.unknown_flagged = known.cumsum(-1), unknown.cumsum(-1)
        self.known_rows = self.known_flagged[..., -1:]
        self.unknown_rows = self.unknown_flagged[..., -1:]

    def mirrored(self) -> "Curve":
        """With known rows as the positives."""
        return Curve(self.unknown[..., ::-1], self.known[..., ::-1])

    def auroc(self) -> Array:
        wins = self.known * (self.unknown_flagged - self.unknown / 2)
        area: Array = (wins / self.known_rows / self.unknown_rows).sum(-1)
        return area

    def average_precision(self) -> Array:
        precision = self.unknown_flagged / np.maximum(self.unknown_flagged + self.known_flagged, 1)
        area: Array = (precision * self.unknown / self.unknown_rows).sum(-1)
        return area

    def false_share_at_95(self) -> Array:
        at = (100 * self.unknown_flagged >= 95 * self.unknown_rows).argmax(-1, keepdims=True)
        share: Array = np.take_along_axis(self.known_flagged, at, -1) / self.known_rows
        return share[..., 0]


METRICS: dict[str, Callable[[Curve], Array]] = {
    "auroc": Curve.auroc,
    "aupr_unknown": Curve.average_precision,
    "aupr_known": lambda curve: curve.mirrored().average_precision(),
    # Papers call both of these FPR95. The first is OpenOOD's and FOLD's, the second AP-OOD's.
    "known_flagged_at_95_caught": Curve.false_share_at_95,
    "unknown_missed_at_95_kept": lambda curve: curve.mirrored().false_share_at_95(),
}


class Estimate(NamedTuple):
    value: float
    low: float  # the ends of a 95% bootstrap interval
    high: float


def evaluate(
    known: ArrayLike, *unknown_sets: ArrayLike, resamples: int = 400
) -> dict[str, Estimate]:
    """Each of `METRICS`, averaged over the unknown sets, which are never pooled."""
    sets = [_checked(scores) for scores in (known, *unknown_sets)]
    values = _measure(sets, [np.ones((1, len(scores))) for scores in sets])
    random, drawn = np.random.default_rng(0), []
    step = max(1, _RESAMPLED_VALUES // sum(map(len, sets)))
    for start in range(0, resamples, step):
        count = min(step, resamples - start)
        weights = [_counts(random.integers(len(x), size=(count, len(x))), len(x)) for x in sets]
        drawn.append(_measure(sets, weights))
    ends = np.quantile(np.concatenate(drawn or [values], 1), [0.025, 0.975], 1, method="weibull")
    rows = zip(METRICS, values[:, 0].tolist(), *ends.tolist(), strict=True)
    return {name: Estimate(*numbers) for name, *numbers in rows}


def roc(known: ArrayLike, *unknown_sets: ArrayLike, points: int = 101) -> tuple[Array, Array]:
    """Shares of known rows flagged, and the mean share of unknown rows caught at each."""
    flagged = np.linspace(0, 1, points) ** 2  # denser where thresholds are set
    thresholds = np.quantile(_checked(known), 1 - flagged, method="inverted_cdf")
    ordered = [np.sort(_checked(scores)) for scores in unknown_sets]
    missed = [np.searchsorted(x, thresholds, side="right") / len(x) for x in ordered]
    return flagged, 1 - np.mean(missed, 0)


def _checked(scores: ArrayLike) -> Array:
    values = np.asarray(scores).astype(np.float64).ravel()
    require(len(values), "A metric needs at least one known and one unknown score.")
    require(not np.isnan(values).any(), "A score is NaN. Leave out the rows that have an error.")
    return values


def _measure(sets: Sequence[Array], weights: Sequence[Array]) -> Array:
    """[metrics, resamples]"""
    results = []
    for unknown, weight in zip(sets[1:], weights[1:], strict=True):
        distinct, level = np.unique(-np.concatenate([sets[0], unknown]), return_inverse=True)
        known_level, unknown_level = np.split(level, [len(sets[0])])
        curve = Curve(
            _counts(known_level, len(distinct), weights[0]),
            _counts(unknown_level, len(distinct), weight),
        )
        results.append([metric(curve) for metric in METRICS.values()])
    mean: Array = np.mean(results, 0)
    return mean


def _counts(bins: NDArray[Any], size: int, weights: Array | None = None) -> Array:
    """A histogram for each resample."""
    resamples = len(bins if weights is None else weights)
    flat = (bins + size * np.arange(resamples)[:, None]).ravel()
    counts = np.bincount(flat, None if weights is None else weights.ravel(), resamples * size)
    return counts.reshape(resamples, size).astype(np.float64)
