"""ROID."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.adapters._shared.forked import Seed
from shiftguard.adapters._shared.optimisers import Optimiser
from shiftguard.adapters._shared.terms import entropy, symmetric_cross_entropy
from shiftguard.adapters._shared.views import Views
from shiftguard.adapters.base import Feed
from shiftguard.adapters.gradient import GradientAdapter, Selection
from shiftguard.core import Signals
from shiftguard.models import TappedModel
from shiftguard.parts import Fraction, streaming


def _spread(values: Tensor) -> Tensor:
    """From 0 to 1, or all 0 where they are equal."""
    return (values - values.min()) / (values.max() - values.min()).clamp_min(1e-12)


class Roid(GradientAdapter):
    """ROID: self-training on rows weighted by certainty and diversity, drawn back to the source.

    Marsden et al., "Universal Test-time Adaptation through Weight Ensembling, Diversity Weighting,
    and Prior Correction", arXiv 2306.00650. For a batch of B rows:

        v = 1 − cos(p, m) and c = −H, each scaled to 0-1 over the batch; m is the moving mean of p
        L = (1/B)·Σ over {v ≥ mean v} of exp(3vc)·(soft likelihood ratio + consistency with a view)

    It also takes `GradientAdapter`'s `lr`, `optimiser`, `momentum`, `trains`, `layers`,
    `reset_every`, `prior` and `min_rows`.

    Args:
        pull: How far θ moves back to θ₀ after each step. Default 0.01.
        consistency: Use the augmented view, for images. Default true.
        prior_correction: Multiply the logits by the batch's smoothed class prior and, unlike the
            paper, by K, which keeps their size. They are then not calibrated. Default true.
        seed: Of its random draws. The global generator is never used. Default 0.

    Raises:
        UnsoundError: The stream starts with a single row, or as `GradientAdapter` does.
    """

    name = "roid"
    needs_company = True
    pull: Fraction = 0.01
    consistency: bool = True
    prior_correction: bool = True
    seed: Seed = 0

    mean_prediction: Tensor | None = streaming()

    def bind(self, model: TappedModel) -> None:
        super().bind(model)
        self.views = Views.of(model)

    def default_optimiser(self) -> Optimiser:
        return "adam" if self.convolutional and self.few_classes else "nesterov"

    def default_lr(self, rows: int) -> float:
        return super().default_lr(rows) / (1 if self.convolutional else 4)

    def select(self, selection: Selection) -> Selection:
        p, past = selection.logits.softmax(1), self.mean_prediction
        past = torch.full_like(p[0], 1 / self.classes) if past is None else past
        diversity = _spread(1 - F.cosine_similarity(p, past[None]))
        emphasis = (3 * diversity * _spread(-entropy(selection.logits))).exp() / len(selection)
        self.mean_prediction = 0.9 * past + 0.1 * p.mean(0)
        return replace(selection, emphasis=emphasis)[diversity >= diversity.mean()]

    def loss(self, selection: Selection) -> Tensor:
        logits = selection.traced().z
        p = logits.softmax(1).clamp_max(0.99)
        losses = -(p * (p / (1 - p) + 1e-5).log()).sum(1)
        if self.consistency and selection.batch.are_images:
            view = selection.viewed(lambda x: self.views.jittered(x, self.random(self.seed), True))
            losses = losses + symmetric_cross_entropy(logits, view)
        return (selection.emphasis * losses).sum()

    def learn(self, selection: Selection) -> None:
        super().learn(selection)
        self.weights = self.current_weights().lerp(self.network.source_weights(), self.pull)

    def forward(self, feed: Feed) -> Signals:
        signals = super().forward(feed)
        p = signals.z[signals.finite()].softmax(1)
        if not self.prior_correction or len(p) < 2:
            return signals
        mean = p.mean(0)
        smoothing = max(1 / len(p), 1 / self.classes) / mean.max()
        prior = (mean + smoothing) / (1 + smoothing * self.classes)
        # The factor K changes no label, and keeps the logits at their usual size.
        return replace(signals, logits=signals.z * prior * self.classes)

    @property
    def revision(self) -> int | None:
        return None if self.prior_correction else super().revision
