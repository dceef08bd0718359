"""AP-OOD's attention pooling, prototype and losses (arXiv 2602.06031, as in the authors' code).

For head j with queries q_jt, and a row with tokens x_s, one softmax spans all t and s:

    a = β⟨q_jt, x_s⟩        ℓ_j = LSE(a)        f_j = Σ exp(a − ℓ_j)·a

The prototype μ_j is f_j of the whole corpus as one row, and d = mean_j (f_j − μ_j)².
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from shiftguard.parts import Part, fitted
from shiftguard.signals import Ragged
from shiftguard.stats.products import linear
from shiftguard.stats.segments import row_maxima, row_sums

_NEGLIGIBLE = -50  # further down, exp gives denormal numbers, which are slow


class Pooled(NamedTuple):
    value: Tensor  # f: [rows, heads]
    log_mass: Tensor  # ℓ: [rows, heads]

    def merged(self) -> "Pooled":
        """All rows as one."""
        value = (self.log_mass.softmax(0) * self.value).sum(0, keepdim=True)
        return Pooled(value, self.log_mass.logsumexp(0, keepdim=True))

    @staticmethod
    def of_corpus(batches: Iterable["Pooled"]) -> "Pooled":
        """Exact, however the corpus is cut into batches."""
        values, log_masses = zip(*(batch.merged() for batch in batches), strict=True)
        return Pooled(torch.cat(values), torch.cat(log_masses)).merged()


class AttentionHeads(Part):
    queries: Tensor  # [heads, queries, width]
    beta: float

    prototype: Tensor = fitted()  # [heads]

    def pool(self, tokens: Ragged) -> Pooled:
        scores = self._scores(tokens)
        largest = row_maxima(_over_queries(torch.amax, scores.detach(), tokens))
        weights = _exp_below(scores, largest, tokens)
        mass = row_sums(_over_queries(torch.sum, weights, tokens))
        total = row_sums(_over_queries(torch.sum, weights * scores, tokens))
        return Pooled(total / mass, largest + mass.log())

    def fit_prototype(self, corpus: Iterable[Ragged]) -> None:
        self.prototype = Pooled.of_corpus(map(self.pool, corpus)).value[0]

    def forward(self, tokens: Ragged) -> Tensor:
        return _distance(self.pool(tokens), self.prototype)

    def regulariser(self) -> Tensor:
        """R = mean_j log ‖Q_j‖²"""
        return self.queries.square().sum((1, 2)).log().mean()

    def loss(self, normal: Ragged, outliers: Ragged | None, outlier_weight: float) -> Tensor:
        """mean d − R, or with outliers mean d − λ·mean log(1 − exp(−d)).

        The prototype is that of the normal rows at hand, and gradients flow through it.
        """
        pooled = self.pool(normal)
        prototype = pooled.merged().value
        spread = _distance(pooled, prototype).mean()
        if outliers is None:
            return spread - self.regulariser()
        unknown = -torch.expm1(-_distance(self.pool(outliers), prototype))
        return spread - outlier_weight * unknown.clamp_min(1e-12).log().mean()

    def contributions(self, tokens: Ragged) -> Tensor:
        """A number for each token. Those of a row add up to its distance."""
        scores, pooled = self._scores(tokens), self.pool(tokens)
        pulls = (_exp_below(scores, pooled.log_mass, tokens) * (scores - self.prototype)).sum(1)
        return (pulls * (pooled.value - self.prototype)[tokens.row]).mean(1)

    def _scores(self, tokens: Ragged) -> Tensor:
        """a: [tokens, queries, heads]"""
        queries = self.beta * self.queries.transpose(0, 1)
        return torch.unflatten(linear(tokens.values, queries.flatten(0, 1)), 1, queries.shape[:2])


def _over_queries(reduce: Callable[..., Tensor], values: Tensor, tokens: Ragged) -> Ragged:
    return Ragged(values.squeeze(1) if values.shape[1] == 1 else reduce(values, 1), tokens.lengths)


def _exp_below(scores: Tensor, ceilings: Tensor, tokens: Ragged) -> Tensor:
    return (scores - ceilings.index_select(0, tokens.row)[:, None]).clamp_min(_NEGLIGIBLE).exp()


def _distance(pooled: Pooled, prototype: Tensor) -> Tensor:
    return (pooled.value - prototype).square().mean(1)
