"""AP-OOD's attention pooling, prototype and losses (arXiv 2602.06031, as in the authors' code).

For head j with queries q_jt, and a row with tokens x_s, one softmax spans all t and s:

    a = β⟨q_jt, x_s⟩        ℓ_j = LSE(a)        f_j = Σ exp(a − ℓ_j)·a

The prototype μ_j is f_j of the whole corpus as one row, and d = mean_j (f_j − μ_j)².
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shiftguard.core import Ragged
from shiftguard.core.stats.products import linear
from shiftguard.core.stats.segments import row_groups, row_maxima, row_sums
from shiftguard.parts import Part, fitted

_NEGLIGIBLE = -50  # further down, exp gives denormal numbers, which are slow
_TOKENS_IN_CACHE = 2048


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


class AttentionHeads(Part, tag="attention-heads"):
    queries: Tensor  # [heads, queries, width]
    beta: float

    prototype: Tensor = fitted()  # [heads]

    def pool(self, tokens: Ragged) -> Pooled:
        queries = self._scaled_queries()
        if not queries.requires_grad:
            return _pooled(_scores(tokens, queries), tokens)[0]
        groups = row_groups(tokens, _TOKENS_IN_CACHE) if queries.is_cpu else [tokens]
        parts = [_TrainedPooling.apply(queries, group) for group in groups]
        return Pooled(*map(torch.cat, zip(*parts, strict=True)))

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

    def over_pieces(self, pieces: Callable[[], Iterable[Ragged]]) -> tuple[Tensor, Tensor]:
        """The distance and the contributions of one row, which is never whole in memory."""
        pooled = Pooled.of_corpus(map(self.pool, pieces()))
        parts = [self.contributions(piece, pooled) for piece in pieces()]
        return _distance(pooled, self.prototype), torch.cat(parts)

    def contributions(self, tokens: Ragged, pooled: Pooled | None = None) -> Tensor:
        """A number for each token. Those of a row add up to its distance."""
        scores, pooled = _scores(tokens, self._scaled_queries()), pooled or self.pool(tokens)
        pulls = (_exp_below(scores, pooled.log_mass, tokens) * (scores - self.prototype)).sum(1)
        return (pulls * (pooled.value - self.prototype)[tokens.row]).mean(1)

    def _scaled_queries(self) -> Tensor:
        """[queries, heads, width]"""
        return (self.beta * self.queries.transpose(0, 1)).contiguous()


class _TrainedPooling(torch.autograd.Function):
    """With w = softmax(a): ∂ℓ/∂a = w and ∂f/∂a = w·(1 + a − f). Autograd takes far more passes."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, tokens: Ragged) -> tuple[Tensor, Tensor]:
        scores = _scores(tokens, queries.detach())
        pooled, weights, mass = _pooled(scores, tokens)
        ctx.kept = tokens, scores, weights, mass, pooled.value.clone()
        return pooled.value, pooled.log_mass

    @staticmethod
    def backward(ctx: Any, of_value: Tensor, of_log_mass: Tensor) -> tuple[Tensor, None]:
        tokens, scores, weights, mass, value = ctx.kept
        row, constant = tokens.row, of_log_mass + of_value * (1 - value)
        slope, gain = ((x / mass).index_select(0, row)[:, None] for x in (constant, of_value))
        of_scores = slope.addcmul(gain, scores).mul_(weights).flatten(1)
        return linear(of_scores.T, tokens.values.T).view(*scores.shape[1:], -1), None


def _scores(tokens: Ragged, queries: Tensor) -> Tensor:
    """a: [tokens, queries, heads]"""
    return torch.unflatten(linear(tokens.values, queries.flatten(0, 1)), 1, queries.shape[:2])


def _pooled(scores: Tensor, tokens: Ragged) -> tuple[Pooled, Tensor, Tensor]:
    """Also the softmax, as its numerators and denominators."""
    largest = row_maxima(_over_queries(torch.amax, scores, tokens))
    weights = _exp_below(scores, largest, tokens)
    mass = row_sums(_over_queries(torch.sum, weights, tokens))
    total = row_sums(_over_queries(torch.sum, weights * scores, tokens))
    return Pooled(total / mass, largest + mass.log()), weights, mass


def _over_queries(reduce: Callable[..., Tensor], values: Tensor, tokens: Ragged) -> Ragged:
    return Ragged(values.squeeze(1) if values.shape[1] == 1 else reduce(values, 1), tokens.lengths)


def _exp_below(scores: Tensor, ceilings: Tensor, tokens: Ragged) -> Tensor:
    return (scores - ceilings.index_select(0, tokens.row)[:, None]).clamp_min_(_NEGLIGIBLE).exp_()


def _distance(pooled: Pooled, prototype: Tensor) -> Tensor:
    return (pooled.value - prototype).square().mean(1)
