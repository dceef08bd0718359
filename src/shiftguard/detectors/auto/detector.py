"""The default detector."""

import math
from contextlib import suppress
from typing import Self

import torch
from torch import Tensor

from shiftguard.core import Ragged, Reference, Signals
from shiftguard.core.stats.ranks import auroc
from shiftguard.detectors.ap_ood.detector import APOOD
from shiftguard.detectors.auto.plan import Plan, plan_for
from shiftguard.detectors.auto.validation import ValidationSplit
from shiftguard.detectors.base import Detector
from shiftguard.errors import UnsoundError, require
from shiftguard.models import Need, TappedModel
from shiftguard.parts import Part, fitted

_TAIL = 3.0  # interquartile ranges, beyond which a score grows only logarithmically
_USELESS_AUROC = 0.55
_PLAN_WORTH = 30  # outliers that it takes to outweigh the plan


class Scales(Part, tag="scales"):
    medians: Tensor  # [members]
    spreads: Tensor

    @classmethod
    def of(cls, scores: Tensor) -> Self:
        low, medians, high = scores.quantile(scores.new_tensor([0.25, 0.5, 0.75]), 0)
        return cls(medians, torch.where(high > low, high - low, 1))

    def forward(self, scores: Tensor) -> Tensor:
        return _TAIL * ((scores - self.medians) / (_TAIL * self.spreads)).asinh()


class Envelope(Part, tag="envelope"):
    """How far in-distribution rows go: up each member's scale, and both ways in their length."""

    edges: Tensor  # [members + 2]
    margins: Tensor
    lowest: float  # of the weighted sums
    highest: float

    @classmethod
    def of(cls, values: Tensor, sums: Tensor) -> Self:
        """The fewer the rows, the less their range says, and the wider the margin."""
        low, high = values.aminmax(dim=0)
        margins = ((high - low) * (0.5 + 10 / len(values))).clamp_min(0.05)
        return cls(high, margins, *map(float, sums.aminmax()))

    def forward(self, values: Tensor) -> Tensor:
        """The lowest usual sum at an edge, and the highest a margin beyond it."""
        outside = ((values - self.edges) / self.margins).amax(1)
        return self.lowest + outside.asinh() / math.asinh(1) * (self.highest - self.lowest)


def _log_lengths(signals: Signals) -> Tensor:
    """[rows, 2]: the log of the features' length, and its negative."""
    log_length = signals.features.square().sum(1, keepdim=True).clamp_min(1e-30).log() / 2
    return torch.cat([log_length, -log_length], 1)


class AutoDetector(Detector):
    """Several cheap detectors on one scale, with weights that suit the data.

        s = Σ_k w_k · (s_k − median_k) / IQR_k,        with far tails damped

    A row on which one member, or the length of the features, is far outside all that
    in-distribution rows show gets a high score whatever the others say. It sees only the fitting
    rows, so the conformal guarantee holds whatever it chooses. It has no options.

    Attributes:
        reasons: What it chose, and why.

    Raises:
        ShiftguardError: There are fewer than 4 rows to fit on.
    """

    name = "auto"
    needs_head = False

    members: list[Detector] = fitted()
    scales: Scales = fitted()
    weights: Tensor = fitted()
    reasons: list[str] = fitted()
    envelope: Envelope | None = fitted()

    def wishes(self, model: TappedModel) -> tuple[Need, ...]:
        if model.modality.few_tokens and not model.answers:
            with suppress(UnsoundError):
                return APOOD().needs(model)
        return ()

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        return tuple(need for member in self.members or () for need in member.needs(model))

    def fit(self, data: Reference) -> Self:
        require(len(data) >= 4, f"auto needs 4 rows to fit on, and has {len(data)}. Add data.")
        self.members, self.scales, self.weights, self.reasons, self.envelope = data.shared(_choose)
        return self

    def forward(self, signals: Signals) -> Tensor:
        scaled: Tensor = self.scales(torch.stack([member(signals) for member in self.members], 1))
        total = scaled @ self.weights
        if self.envelope is None:  # saved by the first release
            return total
        return total.maximum(self.envelope(torch.cat([scaled, _log_lengths(signals)], 1)))

    @property
    def explains(self) -> bool:
        return any(member.explains for member in self.members or ())

    def explain(self, signals: Signals) -> Ragged:
        return next(member for member in self.members if member.explains).explain(signals)


def _choose(data: Reference) -> tuple[list[Detector], Scales, Tensor, list[str], Envelope]:
    split = ValidationSplit.of(data)
    plan = plan_for(data, split.fitting)
    known, outliers = split.scores(plan.members)
    scales, weights = Scales.of(known), known.new_tensor(plan.weights)
    if len(outliers):
        weights = _tuned(weights / weights.sum(), scales(known), scales(outliers))
        plan.reasons.append(f"The weights were then tuned on {len(outliers):,} outliers.")
    elif plan.leave_classes_out and (left_out := split.with_classes_left_out()):
        weights = weights * _useful(plan, left_out).to(weights)
    kept = (weights > 0.01 * weights.sum()).nonzero()[:, 0]
    members = [plan.members[at].fit(data) for at in kept.tolist()]
    weights = weights[kept] / weights[kept].sum()
    shares = sorted(zip(weights.tolist(), map(str, members), strict=True), reverse=True)
    chosen = ", ".join(f"{share:.0%} {name}" for share, name in shares)
    scales = Scales.of(known[:, kept])
    scaled = scales(known[:, kept])
    envelope = Envelope.of(torch.cat([scaled, split.known.map(_log_lengths)], 1), scaled @ weights)
    return members, scales, weights, [chosen, *plan.reasons], envelope


def _useful(plan: Plan, left_out: ValidationSplit) -> Tensor:
    """Left-out classes only veto: the model was trained on them, which flatters its head."""
    known, unknown = left_out.scores(plan.members)
    useful = torch.tensor(list(map(auroc, known.T, unknown.T))) > _USELESS_AUROC
    if useful.all() or not useful.any():
        return torch.ones_like(useful)
    dropped = [str(member) for member, fine in zip(plan.members, useful, strict=True) if not fine]
    plan.reasons.append(f"Dropped {', '.join(dropped)}: no better than chance on left-out classes.")
    return useful


def _tuned(planned: Tensor, known: Tensor, outliers: Tensor) -> Tensor:
    """Climbs a smooth AUROC over the weights, then goes back to the plan if outliers are few."""
    trust = len(outliers) / (len(outliers) + _PLAN_WORTH)
    # Evenly spaced rows, since outliers often come one kind after another.
    known, outliers = (rows[:: 1 + len(rows) // 300] for rows in (known, outliers))
    log_weights = (planned + 0.02).log()
    for _ in range(60):
        with torch.enable_grad():
            weights = log_weights.requires_grad_().softmax(0)
            margins = (outliers @ weights)[:, None] - known @ weights
            wins = (3 * margins / (known @ weights).std().clamp_min(1e-6)).sigmoid()
            slope = torch.autograd.grad((1.001 - wins.mean()).log(), log_weights)[0]
        log_weights = log_weights.detach() - slope.nan_to_num(0).clamp(-0.5, 0.5)
    return planned.lerp(log_weights.softmax(0), trust)
