"""NCTTA: Neural Collapse in Test-Time Adaptation (arXiv 2512.10421), after its authors' code.

    s_j = cos(h, w_j)       d_j = √(2 − 2s_j), the feature-classifier alignment (FCA) distance
    q = (1 − α)·q_geometric + α·q_confidence,   over the k most likely classes
    λ = ρ·exp(E − H) + ν / (1 + η·d_ŷ)
    L = mean over {H < E} of λ·(H + γ·A),       where A pulls h towards the w_j that q weights

The gradient flows through q, and not through λ.
"""

from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.adapters._shared.optimisers import Optimiser
from shiftguard.adapters._shared.terms import (
    class_directions,
    confidence_weight,
    entropy,
    is_confident,
)
from shiftguard.adapters.gradient import GradientAdapter, Selection
from shiftguard.models import TappedModel
from shiftguard.parts import Count, Fraction, NonNegative, Positive

_EPSILON = 1e-8


def fca_distance(cosine: Tensor) -> Tensor:
    """‖ĥ − ŵ‖, from the cosine of the two unit vectors."""
    return (2 - 2 * cosine).clamp_min(1e-24).sqrt()


class Nctta(GradientAdapter):
    name = "nctta"
    optimiser: Optimiser | None = "nesterov"
    alignment: Literal["infonce", "l2", "triplet", "hinge"] = "infonce"
    rank_by: Literal["probability", "hybrid"] = "probability"
    k: Count | None = None  # by default 10 from 100 classes on, and else at most 3
    alpha: Fraction = 0.3
    gamma: NonNegative = 5.0
    rho: NonNegative = 1.0
    nu: NonNegative = 5.0
    eta: NonNegative = 1.0
    temperature: Positive = 1.0
    margin: NonNegative = 0.2  # of the triplet and hinge losses
    entropy_limit: NonNegative = 0.4  # the filter's E, as a share of ln K
    entropy_margin: NonNegative = 0.4  # the weight's E, likewise
    coast: bool = False  # let momentum move the weights when the filter keeps no row

    @classmethod
    def paper(cls, **options: Any) -> Self:
        """The form that the paper describes."""
        described: dict[str, Any] = {"rank_by": "hybrid", "alpha": 0.5, "k": 3, "gamma": 1.0}
        return cls(**described | options)

    def bind(self, model: TappedModel) -> None:
        super().bind(model)
        self.directions = class_directions(model.softmax_head(self.name))

    def default_lr(self, rows: int) -> float:
        # At the authors' 1e-3, a small ViT starts to collapse within ten batches of some shifts.
        return super().default_lr(rows) / (1 if self.convolutional else 2)

    def select(self, selection: Selection) -> Selection:
        return selection[is_confident(selection.logits, self.entropy_limit)]

    def learn(self, selection: Selection) -> None:
        if self.coast and not len(selection):
            self.step(torch.zeros_like(selection.weights), len(selection.batch))
        super().learn(selection)

    def loss(self, selection: Selection) -> Tensor:
        signals = selection.traced()
        unit, logits = F.normalize(signals.features, dim=1), signals.z
        cosines = unit @ self.directions.T
        distance = fca_distance(cosines.detach().gather(1, logits.argmax(1, keepdim=True))[:, 0])
        weight = self.rho * confidence_weight(logits, self.entropy_margin)
        weight += self.nu / (1 + self.eta * distance)
        misalignment = self.misalignment(unit, cosines, *self.target(cosines, logits))
        return (weight * (entropy(logits) + self.gamma * misalignment)).mean()

    def target(self, cosines: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The top classes and their weights q, each [rows, k]."""
        classes, probabilities = logits.shape[1], logits.softmax(1)
        k = min(self.k or (min(3, classes - 1) if self.few_classes else 10), classes)
        if self.rank_by == "hybrid":
            geometric = (-fca_distance(cosines)).softmax(1)
            hybrid, top = torch.lerp(geometric, probabilities, self.alpha).topk(k)
            return top, F.normalize(hybrid, p=1, dim=1)
        likeliest, top = probabilities.topk(k)
        gap = 1 - cosines.gather(1, top).clamp(-1, 1)
        spread, mean = gap.std(1, correction=0, keepdim=True), gap.mean(1, keepdim=True)
        geometric = ((mean - gap) / (spread + _EPSILON)).softmax(1)
        hybrid = torch.lerp(geometric, F.normalize(likeliest + _EPSILON, p=1, dim=1), self.alpha)
        return top, F.normalize(hybrid + _EPSILON, p=1, dim=1) if 0 < self.alpha < 1 else hybrid

    def misalignment(self, unit: Tensor, cosines: Tensor, top: Tensor, q: Tensor) -> Tensor:
        """A, for each row."""
        if self.alignment == "infonce":
            shares = (cosines / self.temperature).log_softmax(1).gather(1, top)
            return -(shares + q.clamp_min(1e-30).log()).logsumexp(1)
        prototype = F.normalize(torch.einsum("nk,nkd->nd", q, self.directions[top]), dim=1)
        if self.alignment == "l2":
            return (unit - prototype).square().sum(1)
        pull = unit * prototype if self.alignment == "triplet" else q * cosines.gather(1, top)
        hardest_negative = cosines.scatter(1, top, -torch.inf).amax(1)
        return (self.margin - pull.sum(1) + hardest_negative).relu()
