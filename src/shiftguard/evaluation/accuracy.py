"""How right a classifier is, and how well it knows that."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from shiftguard.core.stats.ranks import auroc


def accuracy(correct: Tensor) -> float:
    return float(correct.double().mean())


def calibration_error(confidence: Tensor, correct: Tensor, bins: int = 15) -> float:
    """ECE = Σ_bins (n_bin / n)·|accuracy − mean confidence|, over equal bins (low, high]."""
    confidence = confidence.double()
    where = (confidence * bins).ceil().long().clamp(1, bins) - 1
    gaps = confidence.new_zeros(bins).index_add_(0, where, correct.double() - confidence)
    return float(gaps.abs().sum() / len(correct))


def worst_group(correct: Tensor, groups: Sequence[Hashable]) -> float | None:
    """The lowest accuracy of any group. Rows whose group is None belong to none."""
    members = defaultdict(list)
    for group, right in zip(groups, correct.tolist(), strict=True):
        if group is not None:
            members[group].append(right)
    return min((sum(rows) / len(rows) for rows in members.values()), default=None)


def oscr(known: Tensor, correct: Tensor, unknown: Tensor) -> float:
    """The share of (known, unknown) pairs where the known row is classified correctly and has the
    lower score. Scores are higher for the unknown."""
    return accuracy(correct) * auroc(known[correct], unknown) if torch.any(correct) else 0.0
