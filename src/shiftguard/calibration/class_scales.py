"""One scale for the scores of all classes, so that a hard class does not take all the flags.

A class's scores are moved and stretched until their median, and their mean excess over it, are
those of a typical class. A difference that chance could explain is left alone. Unknown inputs tend
to fall in the hard classes, so this costs some of them, and is done only where it is needed.
"""

from typing import Self

import torch
from torch import Tensor

from shiftguard.parts import Part

_LEAST_ROWS = 60
_FOLDS = 5
_CHANCE = 2.0  # differences shrink by this many times their variance (the non-negative garrote)


class ClassScales(Part, tag="class-scales"):
    factors: Tensor  # [classes]
    offsets: Tensor  # [classes]

    @classmethod
    def fit(cls, scores: Tensor, predicted: Tensor, weights: Tensor, classes: int) -> Self | None:
        """None if all classes are alike, or too small to tell."""
        rows = weights.new_zeros(classes).index_add_(0, predicted, weights)
        known = (rows >= _LEAST_ROWS).nonzero()[:, 0]
        if len(known) < 2:
            return None
        median, excess = torch.stack([_tail(scores[predicted == x]) for x in known]).double().T
        if not (excess > 0).all():  # tied scores have no scale
            return None
        centre, unit = median.quantile(0.5), excess.quantile(0.5)
        higher, wider, variance = median - centre, (excess / unit).log(), 2 / rows[known]
        clearly_higher = _shrunk(higher, 1.25 * variance * excess.square())
        clearly_wider = _shrunk(wider, variance)
        # A hard class gets the benefit of the doubt, by one standard error.
        hard = (clearly_higher > 0) | (clearly_wider > 0)
        median = centre + torch.where(hard, higher, clearly_higher)
        factor = (-torch.where(hard, wider + variance.sqrt(), clearly_wider)).exp()
        factors, offsets = scores.new_ones(classes), scores.new_zeros(classes)
        factors[known], offsets[known] = factor.to(scores), (centre - factor * median).to(scores)
        return cls(factors, offsets) if offsets.any() else None

    def forward(self, scores: Tensor, predicted: Tensor) -> Tensor:
        return scores * self.factors[predicted] + self.offsets[predicted]


def has_hard_class(flagged: Tensor, predicted: Tensor, weights: Tensor, share: float) -> bool:
    """Whether one threshold for all gives some class far more than its `share` of flags."""
    rows, flags = (predicted.bincount(x) for x in (weights, weights * flagged))
    return bool(((rows >= _LEAST_ROWS) & (flags > share * rows + 3 * (share * rows).sqrt())).any())


def cross_fitted(
    scores: Tensor, predicted: Tensor, weights: Tensor, classes: int, group: Tensor
) -> Tensor:
    """Each row's score on scales that were fitted without its group, as a new row's would be."""
    scaled = scores.clone()
    for fold in range(_FOLDS):
        own = group % _FOLDS == fold
        # The weights stay those of all rows, so that the same classes are scaled.
        more = weights[~own] * _FOLDS / (_FOLDS - 1)
        if scales := ClassScales.fit(scores[~own], predicted[~own], more, classes):
            scaled[own] = scales(scores[own], predicted[own])
    return scaled


def _tail(scores: Tensor) -> Tensor:
    median, ceiling = scores.quantile(scores.new_tensor([0.5, 0.98]))
    return torch.stack([median, 2 * (scores.clamp(median, ceiling) - median).mean()])


def _shrunk(difference: Tensor, variance: Tensor) -> Tensor:
    return difference * (1 - _CHANCE * variance / difference.square().clamp_min(1e-300)).relu()
