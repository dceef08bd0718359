"""How well scores tell out-of-distribution rows, which score higher, from in-distribution ones."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from shiftguard.errors import require

Array = NDArray[Any]
_RESAMPLES = 400
_RESAMPLED_VALUES = 2**21


# A metric takes the counts of negatives and of positives at each distinct score, highest first.
# Both are [resamples, scores], so that a bootstrap sorts nothing twice.
def _auroc(negatives: Array, positives: Array) -> Any:
    wins = negatives * (positives.cumsum(1) - positives / 2)
    return wins.sum(1) / (negatives.sum(1) * positives.sum(1))


def _average_precision(negatives: Array, positives: Array) -> Any:
    precision = positives.cumsum(1) / np.maximum((negatives + positives).cumsum(1), 1)
    return (precision * positives).sum(1) / positives.sum(1)


def _fpr95(negatives: Array, positives: Array) -> Any:
    caught_before = positives.cumsum(1) - positives
    flagged = 100 * caught_before < 95 * positives.sum(1, keepdims=True)
    return (negatives * flagged).sum(1) / negatives.sum(1)


METRICS: dict[str, Callable[[Array, Array], Any]] = {
    "auroc": _auroc,
    "aupr_unknown": _average_precision,
    "aupr_known": lambda known, unknown: _average_precision(unknown[:, ::-1], known[:, ::-1]),
    # Papers call both of these FPR95. The first is OpenOOD's and FOLD's, the second AP-OOD's.
    "known_flagged_at_95_caught": _fpr95,
    "unknown_missed_at_95_kept": lambda known, unknown: _fpr95(unknown[:, ::-1], known[:, ::-1]),
}


class Estimate(NamedTuple):
    """A metric with its 95% interval.

    Args:
        value: On the rows as they are.
        low: The interval's lower end.
        high: Its upper end.
    """

    value: float
    low: float
    high: float


def evaluate(known: ArrayLike, *unknown_sets: ArrayLike) -> dict[str, Estimate]:
    """Measures a detector: AUROC, AUPR and FPR95, the last two with either side as the positives.

    Args:
        known: The scores of in-distribution rows.
        *unknown_sets: Those of each out-of-distribution set. The sets are averaged, never pooled.

    Returns:
        An estimate for each name in `METRICS`.

    Raises:
        ShiftguardError: A set is empty, or a score is NaN.
    """
    sets = [_checked(scores) for scores in (known, *unknown_sets)]
    values = _measure(sets, [np.arange(len(scores))[None] for scores in sets])
    random, drawn = np.random.default_rng(0), []
    step = max(1, _RESAMPLED_VALUES // sum(map(len, sets)))
    for start in range(0, _RESAMPLES, step):
        count = min(step, _RESAMPLES - start)
        drawn.append(_measure(sets, [random.integers(len(x), size=(count, len(x))) for x in sets]))
    ends = np.quantile(np.concatenate(drawn, 1), [0.025, 0.975], 1, method="weibull")
    rows = zip(METRICS, values[:, 0].tolist(), *ends.tolist(), strict=True)
    return {name: Estimate(*numbers) for name, *numbers in rows}


def share(hits: int, rows: int) -> Estimate:
    """Estimates a share, such as that of the unknown rows which a threshold catches.

    Args:
        hits: How many rows count.
        rows: Out of how many.

    Returns:
        The share with its exact (Clopper-Pearson) 95% interval.
    """
    low = scipy.special.betaincinv(hits, rows - hits + 1, 0.025) if hits else 0
    high = scipy.special.betaincinv(hits + 1, rows - hits, 0.975) if hits < rows else 1
    return Estimate(hits / rows, float(low), float(high))


def roc(known: ArrayLike, *unknown_sets: ArrayLike) -> tuple[Array, Array]:
    """Traces a detector's ROC curve.

    Args:
        known: The scores of in-distribution rows.
        *unknown_sets: Those of each out-of-distribution set. The sets are averaged, never pooled.

    Returns:
        Shares of in-distribution rows flagged, and of out-of-distribution rows caught at each.

    Raises:
        ShiftguardError: A set is empty, or a score is NaN.
    """
    flagged = np.linspace(0, 1, 101) ** 2  # denser where thresholds are set
    thresholds = np.quantile(_checked(known), 1 - flagged, method="inverted_cdf")
    ordered = [np.sort(_checked(scores)) for scores in unknown_sets]
    missed = [np.searchsorted(x, thresholds, side="right") / len(x) for x in ordered]
    return flagged, 1 - np.mean(missed, 0)


def _checked(scores: ArrayLike) -> Array:
    values = np.asarray(scores).astype(np.float64).ravel()
    require(len(values), "A metric needs at least one known and one unknown score.")
    require(not np.isnan(values).any(), "A score is NaN. Leave out the rows that have an error.")
    return values


def _measure(sets: Sequence[Array], picks: Sequence[Array]) -> Any:
    """[metrics, resamples]. `picks` holds the rows that each resample takes of each set."""
    known, results = sets[0], []
    for unknown, picked in zip(sets[1:], picks[1:], strict=True):
        distinct, ranks = np.unique(-np.concatenate([known, unknown]), return_inverse=True)
        counts = [_histograms(ranks[x], len(distinct)) for x in (picks[0], len(known) + picked)]
        results.append([metric(*counts) for metric in METRICS.values()])
    return np.mean(results, 0)


def _histograms(resamples: Array, bins: int) -> Array:
    return np.stack([np.bincount(ranks, minlength=bins) for ranks in resamples])
