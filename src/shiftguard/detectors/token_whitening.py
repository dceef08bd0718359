"""Token states in units of their normal spread, and the run of tokens that lies farthest out."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor

from shiftguard.parts import Part
from shiftguard.signals import Ragged
from shiftguard.stats.moments import moments
from shiftguard.stats.segments import row_maxima, trailing_sums
from shiftguard.stats.whitening import ridge


class TokenWhitening(Part):
    origin: Tensor  # [width]
    directions: Tensor  # [width, width]: the covariance's eigenvectors, the quietest first

    @classmethod
    def of(cls, corpus: Iterable[Ragged], dtype: torch.dtype) -> Self:
        stats = moments(((x.values, torch.zeros_like(x.row)) for x in corpus), 1)
        variances, directions = torch.linalg.eigh(stats.total)
        spread = (variances + ridge(stats.total, stats.rows)).clamp_min(1e-12).sqrt()
        return cls(stats.mean.to(dtype), (directions / spread).to(dtype).contiguous())

    def forward(self, tokens: Ragged) -> Ragged:
        return Ragged((tokens.values - self.origin) @ self.directions, tokens.lengths)


class OddestSpan(Part):
    """The largest sum of `size` neighbouring tokens' squared Mahalanobis distances.

    Only the quieter half of the directions counts: the others mostly tell words apart.
    """

    size: int

    def forward(self, white: Ragged) -> Tensor:
        return row_maxima(self._sums(white))

    def contributions(self, white: Ragged) -> Tensor:
        """The distances of that span's tokens, and 0 for all others."""
        sums, row = self._sums(white), white.row
        place = torch.arange(len(row), device=row.device)
        ends = torch.where(sums.values == row_maxima(sums)[row], place, -1).double()
        before_end = row_maxima(Ragged(ends, white.lengths))[row] - place
        return _distances(white) * ((before_end >= 0) & (before_end < self.size))

    def _sums(self, white: Ragged) -> Ragged:
        distances = Ragged(_distances(white), white.lengths)
        return Ragged(trailing_sums(distances, self.size), white.lengths)


def _distances(white: Ragged) -> Tensor:
    return white.values[:, : (white.values.shape[1] + 1) // 2].square().sum(1)
