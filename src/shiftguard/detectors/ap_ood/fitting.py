"""Fitting AP-OOD's views, by the paper's recipe or on whitened tokens."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shiftguard.core import Ragged, Reference
from shiftguard.detectors._shared.tokens import TokenSource
from shiftguard.detectors.ap_ood.heads import AttentionHeads
from shiftguard.detectors.ap_ood.tails import differ, tail_scale
from shiftguard.detectors.ap_ood.training import Recipe, batches, train
from shiftguard.detectors.ap_ood.views import TINY, Views
from shiftguard.detectors.ap_ood.whitening import OddestSpan, TokenWhitening, mahalanobis_queries
from shiftguard.errors import require

# The paper's settings for summarisation, by side and by whether there are outliers.
_PUBLISHED = {
    ("input", False): Recipe(0.25, 4, 1000, 512, 0.01, 1.0),
    ("input", True): Recipe(1.0, 4, 1000, 512, 0.01, 1.0),
    ("output", False): Recipe(0.5, 16, 1000, 512, 0.01, 1.0),
    ("output", True): Recipe(2.0, 16, 1000, 512, 0.01, 10.0),
}
_UNTRAINED = Recipe(
    beta=0.1, queries=1, steps=0, batch_size=32, learning_rate=3e-3, outlier_weight=1
)
# Each view's z counts as slope·(z − threshold), so the span decides only where it stands out.
_HEADS, _SPAN = (1.0, 0.0), (8.0, 1.0)


@dataclass(frozen=True)
class Fitting:
    source: TokenSource
    corpus: Callable[[Reference], Iterator[Ragged]]
    token: Tensor  # one, which shows their width, precision and device
    given: Mapping[str, Any]  # the user's options that a `Recipe` has
    heads: int | None
    span: int | None

    def published(self, data: Reference) -> Views:
        recipe = _PUBLISHED[self.source.side, bool(data.outliers)]._replace(**self.given)
        token = self.token
        shape = (self.heads or max(1, len(token) // recipe.queries), recipe.queries, len(token))
        queries = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(token)
        queries /= len(token) ** 0.5 if data.outliers else 1
        heads = self._trained(queries, recipe, data, data.outliers)
        offsets = token.new_zeros(1) if data.outliers else -heads.regulariser()[None]
        return Views(None, [heads], token.new_ones(1), offsets)

    def whitened(self, data: Reference) -> Views:
        is_aside = data.shuffled() < min(1000, max(2, len(data) // 5))
        aside, rest = data[is_aside], data[~is_aside]
        reads_input = self.source.side == "input"
        unit_mean = reads_input and self.source.layer is None and _has_unit_features(data)
        whitening = TokenWhitening.of(self.corpus(rest), unit_mean, self.token.dtype)
        whitening = whitening.to(self.token.device)
        white = replace(self, corpus=lambda rows: map(whitening, self.corpus(rows)))

        views: list[AttentionHeads | OddestSpan] = [white._unsupervised_heads(rest)]
        # In a sentence encoder's last layer every token describes the whole text, and nobody can
        # plant a span in what a model writes.
        usual_span = 4 if reads_input and not unit_mean else 0
        if span := (usual_span if self.span is None else self.span):
            views.append(OddestSpan(span))
        slope, threshold = self.token.new_tensor([_HEADS, _SPAN][: len(views)]).T
        found = Views(whitening, views, slope, threshold)
        logs = white._distances(found, aside).clamp_min(TINY).log()
        low, median, high = logs.quantile(logs.new_tensor([0.25, 0.5, 0.75]), dim=0)
        slopes = slope / (high - low).clamp_min(1e-3)
        found = found._replace(slopes=slopes, offsets=-slopes * median - slope * threshold)
        return white._taught(found, rest, aside, data.outliers) if data.outliers else found

    def _taught(
        self, found: Views, rest: Reference, aside: Reference, outliers: Reference
    ) -> Views:
        trained = self._semi_supervised_heads(rest, outliers)
        own = torch.cat([*map(trained, self.corpus(aside))]).clamp_min(TINY).log()
        known, unknown = (
            found.evidence(self._distances(found, x)).logsumexp(1) for x in (aside, outliers)
        )
        count = len(outliers) if differ(rest, outliers, known, unknown) else 1
        slope, offset = tail_scale(own, known, count)
        slopes, offsets = (
            torch.cat([found.slopes, slope[None]]),
            torch.cat([found.offsets, offset[None]]),
        )
        return Views(found.whitening, [*found.views, trained], slopes, offsets)

    def _distances(self, views: Views, data: Reference) -> Tensor:
        return torch.cat([*map(views.distances, self.corpus(data))])

    def _unsupervised_heads(self, normal: Reference) -> AttentionHeads:
        # With outliers, the options are those of the heads that learn from them.
        recipe = _UNTRAINED if normal.outliers else _UNTRAINED._replace(**self.given)
        count = (not normal.outliers and self.heads) or len(self.token) // recipe.queries
        directions = mahalanobis_queries(self.corpus(normal)).to(self.token)
        return self._trained(_dealt(directions, count, recipe.queries), recipe, normal, None)

    def _semi_supervised_heads(self, normal: Reference, outliers: Reference) -> AttentionHeads:
        steps = min(1000, max(50, len(outliers) // 2))
        recipe = _UNTRAINED._replace(beta=0.5, steps=steps)._replace(**self.given)
        count = self.heads or len(self.token) // (2 * recipe.queries)
        axes = torch.eye(len(self.token)).to(self.token)
        return self._trained(_dealt(axes, count, recipe.queries), recipe, normal, outliers)

    def _trained(
        self, queries: Tensor, recipe: Recipe, normal: Reference, outliers: Reference | None
    ) -> AttentionHeads:
        heads = AttentionHeads(queries, recipe.beta)
        if recipe.steps:
            unknown = batches(outliers, self.corpus, recipe.batch_size) if outliers else None
            train(heads, batches(normal, self.corpus, recipe.batch_size), unknown, recipe)
        heads.fit_prototype(self.corpus(normal))
        return heads


def _has_unit_features(data: Reference) -> bool:
    """As a sentence encoder has, whose token states mean something only up to their scale."""
    lengths = data.sample(16).map(lambda signals: signals.features.norm(dim=1))
    return bool((lengths - 1).abs().max() < 1e-4)


def _dealt(directions: Tensor, heads: int, queries: int) -> Tensor:
    """[heads, queries, width]: the first of the directions and, after them, their opposites."""
    count, width = max(1, heads) * queries, len(directions)
    require(
        count <= 2 * width,
        f"ap-ood: heads times queries is {count}, and tokens of width {width} allow {2 * width}. "
        'Lower them, or pass recipe="paper".',
    )
    return torch.cat([directions, -directions])[:count].view(-1, queries, width).clone()
