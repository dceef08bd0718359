"""Token states in units of their normal spread, and the run of tokens that lies farthest out."""

from collections.abc import Callable, Iterable
from typing import Self

import torch
from torch import Tensor

from shiftguard.core import Ragged
from shiftguard.core.stats.moments import Moments, moments
from shiftguard.core.stats.products import linear
from shiftguard.core.stats.segments import row_maxima, row_means, trailing_sums
from shiftguard.core.stats.whitening import ridge
from shiftguard.parts import Part


class TokenWhitening(Part, tag="token-whitening"):
    origin: Tensor  # [width]
    directions: Tensor  # [width, width], in columns
    unit_mean: bool  # first scale each row so that its mean has length 1

    @classmethod
    def of(cls, corpus: Iterable[Ragged], unit_mean: bool, dtype: torch.dtype) -> Self:
        stats = _moments(_scaled(tokens, unit_mean) for tokens in corpus)
        return cls(stats.mean.to(dtype), _directions(stats, None).to(dtype), unit_mean)

    def forward(self, tokens: Ragged) -> Ragged:
        centred = _scaled(tokens, self.unit_mean) - self.origin
        return Ragged(linear(centred, self.directions.T), tokens.lengths)

    def of_piece(self, piece: Tensor, mean: Tensor) -> Tensor:
        """Some tokens of a row, whose tokens have this `mean`."""
        scaled = piece / mean.norm().clamp_min(1e-12) if self.unit_mean else piece
        return linear(scaled - self.origin, self.directions.T)


def mahalanobis_queries(white: Iterable[Ragged]) -> Tensor:
    """[width, width]: rows that whiten the mean-pooled states, scaled to length 1 on average.

    The fewer the rows, the more their covariance is shrunk towards that of the tokens.
    """
    stats = _moments(map(row_means, white))
    width = len(stats.mean)
    queries = _directions(stats, width / (width + stats.rows)).T
    return queries / queries.square().sum(1).mean().sqrt()


def _scaled(tokens: Ragged, unit_mean: bool) -> Tensor:
    if not unit_mean:
        return tokens.values
    lengths = row_means(tokens).square().sum(1, keepdim=True).sqrt().clamp_min(1e-12)
    return tokens.values / lengths[tokens.row]


def _moments(chunks: Iterable[Tensor]) -> Moments:
    return moments(((x, x.new_zeros(len(x), dtype=torch.int64)) for x in chunks), classes=1)


def _directions(stats: Moments, shrinkage: float | None) -> Tensor:
    """The covariance's eigenvectors over their spreads, the quietest first."""
    variances, directions = torch.linalg.eigh(stats.total)
    added = ridge(stats.total, stats.rows, shrinkage)
    scaled: Tensor = directions / (variances + added).clamp_min(1e-12).sqrt()
    return scaled.contiguous()


class OddestSpan(Part, tag="oddest-span"):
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
        ends = torch.where(sums.values == row_maxima(sums)[row], place, -1)
        before_end = (
            torch.zeros_like(white.lengths).scatter_reduce(0, row, ends, "amax")[row] - place
        )
        return _distances(white) * ((before_end >= 0) & (before_end < self.size))

    def over_pieces(self, pieces: Callable[[], Iterable[Ragged]]) -> tuple[Tensor, Tensor]:
        """The distance and the contributions of one row, which is never whole in memory."""
        lengths = torch.cat([_distances(piece).sqrt() for piece in pieces()])[:, None]
        row = Ragged(lengths, torch.tensor([len(lengths)], device=lengths.device))
        return self(row), self.contributions(row)

    def _sums(self, white: Ragged) -> Ragged:
        distances = Ragged(_distances(white), white.lengths)
        return Ragged(trailing_sums(distances, self.size), white.lengths)


def _distances(white: Ragged) -> Tensor:
    return white.values[:, : (white.values.shape[1] + 1) // 2].square().sum(1)
