"""NCTTA."""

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
    """NCTTA: entropy minimisation that also aligns each feature with its likely classes.

    Chen et al., "Neural Collapse in Test-Time Adaptation", arXiv 2512.10421. The defaults follow
    the authors' code, and `paper` gives the form that the paper describes.

        s_j = cos(h, w_j)       d_j = √(2 − 2s_j), the feature-classifier alignment (FCA) distance
        q = (1 − α)·q_geometric + α·q_confidence,   over the k most likely classes
        λ = ρ·exp(E − H) + ν / (1 + η·d_ŷ)
        L = mean over {H < E} of λ·(H + γ·A),       where A pulls h towards the w_j that q weights

    The gradient flows through q, and not through λ. Nothing anchors θ to the source, so set
    `reset_every` on a long stream.

    It also takes `GradientAdapter`'s `lr`, `momentum`, `trains`, `layers`, `reset_every`, `prior`
    and `min_rows`.

    Args:
        optimiser: Default "nesterov".
        alignment: A is "infonce", the default, or "l2", "triplet" or "hinge".
        rank_by: The top k are chosen by "probability", the default, or by the "hybrid" q.
        k: By default 10 from 100 classes on, and else min(3, K − 1).
        alpha: α. Default 0.3.
        gamma: γ. Default 5.
        rho: ρ. Default 1.
        nu: ν. Default 5.
        eta: η. Default 1.
        temperature: Of InfoNCE. Default 1.
        margin: Of the triplet and hinge losses. Default 0.2.
        entropy_limit: The filter's E, as a share of ln K. Default 0.4.
        entropy_margin: The E in λ, likewise. Default 0.4.
        coast: Let momentum move θ when the filter keeps no row, as the authors' code does. Default
            false.

    Raises:
        UnsoundError: The head is not linear, or as `GradientAdapter` does.

    Examples:
        >>> import torch, shiftguard as sg
        >>> network = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 3))
        >>> model = sg.adapt(network, sg.adapters.Nctta(alignment="triplet", reset_every=1000))
        >>> logits = model(torch.randn(64, 8))
    """

    name = "nctta"
    optimiser: Optimiser | None = "nesterov"
    alignment: Literal["infonce", "l2", "triplet", "hinge"] = "infonce"
    rank_by: Literal["probability", "hybrid"] = "probability"
    k: Count | None = None
    alpha: Fraction = 0.3
    gamma: NonNegative = 5.0
    rho: NonNegative = 1.0
    nu: NonNegative = 5.0
    eta: NonNegative = 1.0
    temperature: Positive = 1.0
    margin: NonNegative = 0.2
    entropy_limit: NonNegative = 0.4
    entropy_margin: NonNegative = 0.4
    coast: bool = False

    @classmethod
    def paper(cls, **options: Any) -> Self:
        """The form that the paper describes, with α = 0.5, k = 3 and γ = 1.

        Its target is q ∝ (1 − α)·softmax(−d) + α·p, and the classes are ranked by q.

        Args:
            **options: Any option of the class.

        Returns:
            A new adapter.
        """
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
