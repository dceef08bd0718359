"""EATA: efficient test-time adaptation without forgetting (arXiv 2204.02610).

    S = {H < E and cos(p, m) < ε},      with m the moving mean of the kept rows' p
    L = mean over S of exp(E − H)·H + β·Σ F·(θ − θ₀)²

F, the Fisher information, comes from normal data. Without any, this is the paper's ETA.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.adapters.base import Normal
from shiftguard.adapters.gradient import GradientAdapter, Lesson
from shiftguard.adapters.terms import confidence_weight, entropy, is_confident
from shiftguard.models import Inputs
from shiftguard.parts import Count, NonNegative, Positive, fitted, streaming


class Eata(GradientAdapter):
    name = "eata"
    entropy_limit: NonNegative = 0.4  # E, as a share of ln K
    similarity_limit: Positive | None = None  # ε; by default from the number of classes
    beta: NonNegative | None = None  # by default 2000 from 100 classes on, and else 1
    fisher_rows: Count = 2000

    fisher: Tensor | None = fitted()
    mean_prediction: Tensor | None = streaming()

    def fit(self, normal: Normal) -> None:
        weights = self.network.source_weights().requires_grad_()

        def surprise(inputs: Inputs) -> Tensor:
            logits = self.run(inputs, weights).z
            return F.cross_entropy(logits, logits.argmax(1))

        total, batches, rows = torch.zeros_like(weights), 0, 0
        for inputs in normal.inputs():
            squares = self.gradient(partial(surprise, inputs), weights).square()
            if squares.isfinite().all():
                total, batches, rows = total + squares, batches + 1, rows + len(inputs)
            if rows >= self.fisher_rows:
                break
        self.fisher = total / max(1, batches)

    def select(self, lesson: Lesson) -> Lesson:
        lesson = lesson[is_confident(lesson.logits, self.entropy_limit)]
        past = self.mean_prediction
        if past is not None:
            # The power law through the paper's 0.4 for 10 classes and 0.05 for 1000.
            limit = self.similarity_limit or 0.4 * (self.classes / 10) ** -0.451545
            lesson = lesson[F.cosine_similarity(lesson.logits.softmax(1), past[None]) < limit]
        if len(lesson):
            mean = lesson.logits.softmax(1).mean(0)
            self.mean_prediction = mean if past is None else 0.9 * past + 0.1 * mean
        return replace(lesson, emphasis=confidence_weight(lesson.logits, self.entropy_limit))

    def loss(self, lesson: Lesson) -> Tensor:
        loss = (lesson.emphasis * entropy(lesson.traced().z)).mean()
        if self.fisher is None:
            return loss
        beta = (1 if self.few_classes else 2000) if self.beta is None else self.beta
        # A stiffer spring than this would throw a weight past θ₀, further at every step.
        stiffness = (beta * self.fisher).clamp_max(0.5 / self.rate(len(lesson.batch)))
        return loss + (stiffness * (lesson.weights - self.network.source_weights()).square()).sum()
