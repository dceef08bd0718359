"""EATA."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.adapters._shared.terms import confidence_weight, entropy, is_confident
from shiftguard.adapters.base import Normal
from shiftguard.adapters.gradient import GradientAdapter, Selection
from shiftguard.core import Inputs
from shiftguard.parts import Count, NonNegative, Positive, fitted, streaming


class Eata(GradientAdapter):
    """EATA: entropy minimisation on confident and novel rows, anchored to the source.

    Niu et al., "Efficient Test-Time Model Adaptation without Forgetting", arXiv 2204.02610.

        S = {H < E and cos(p, m) < ε},      with m the moving mean of the kept rows' p
        L = mean over S of exp(E − H)·H + β·Σ F·(θ − θ₀)²

    F, the Fisher information, comes from in-distribution data. Without any, this is the paper's
    ETA. Unlike the paper, β·F is capped at 1 / (2·lr), so that the penalty cannot overshoot.

    It also takes `GradientAdapter`'s `lr`, `optimiser`, `momentum`, `trains`, `layers`,
    `reset_every`, `prior` and `min_rows`.

    Args:
        entropy_limit: E, as a share of ln K. Default 0.4.
        similarity_limit: ε. By default the power law in K through the paper's 0.4 for 10 classes
            and 0.05 for 1,000.
        beta: β. By default 1, or 2000 from 100 classes on.
        fisher_rows: The most rows that F is estimated on. Default 2,000.

    Raises:
        UnsoundError: As `GradientAdapter` does.
    """

    name = "eata"
    entropy_limit: NonNegative = 0.4
    similarity_limit: Positive | None = None
    beta: NonNegative | None = None
    fisher_rows: Count = 2000

    fisher: Tensor | None = fitted()
    mean_prediction: Tensor | None = streaming()

    @property
    def input_rows(self) -> int:
        return self.fisher_rows

    def fit(self, normal: Normal) -> None:
        weights = self.network.source_weights().requires_grad_()

        def surprise(inputs: Inputs) -> Tensor:
            logits = self.run(inputs, weights).z
            return F.cross_entropy(logits, logits.argmax(1))

        total, batches = torch.zeros_like(weights), 0
        for inputs in normal.inputs:
            squares = self.gradient(partial(surprise, inputs), weights).square()
            if squares.isfinite().all():
                total, batches = total + squares, batches + 1
        self.fisher = total / max(1, batches)

    def select(self, selection: Selection) -> Selection:
        selection = selection[is_confident(selection.logits, self.entropy_limit)]
        past = self.mean_prediction
        if past is not None:
            # The power law through the paper's 0.4 for 10 classes and 0.05 for 1000.
            limit = self.similarity_limit or 0.4 * (self.classes / 10) ** -0.451545
            selection = selection[
                F.cosine_similarity(selection.logits.softmax(1), past[None]) < limit
            ]
        if len(selection):
            mean = selection.logits.softmax(1).mean(0)
            self.mean_prediction = mean if past is None else 0.9 * past + 0.1 * mean
        return replace(selection, emphasis=confidence_weight(selection.logits, self.entropy_limit))

    def loss(self, selection: Selection) -> Tensor:
        loss = (selection.emphasis * entropy(selection.traced().z)).mean()
        if self.fisher is None:
            return loss
        beta = (1 if self.few_classes else 2000) if self.beta is None else self.beta
        # A stiffer spring than this would throw a weight past θ₀, further at every step.
        stiffness = (beta * self.fisher).clamp_max(0.5 / self.rate(len(selection.batch)))
        return (
            loss + (stiffness * (selection.weights - self.network.source_weights()).square()).sum()
        )
