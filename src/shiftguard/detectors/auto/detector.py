"""The default detector: several cheap ones on one scale, with weights that suit the data.

    s = Σ_k w_k · (s_k − median_k) / IQR_k,        with far tails damped

It sees only the fitting rows, so the threshold's guarantee holds whatever it chooses.
"""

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


class AutoDetector(Detector):
    name = "auto"
    needs_head = False

    members: list[Detector] = fitted()
    scales: Scales = fitted()
    weights: Tensor = fitted()
    reasons: list[str] = fitted()  # what it chose, and why

    def wishes(self, model: TappedModel) -> tuple[Need, ...]:
        if model.modality.few_tokens and model.logit_task is None:
            with suppress(UnsoundError):
                return APOOD().needs(model)
        return ()

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        return tuple(need for member in self.members or () for need in member.needs(model))

    def fit(self, data: Reference) -> Self:
        require(len(data) >= 4, f"auto needs 4 rows to fit on, and has {len(data)}. Add data.")
        self.members, self.scales, self.weights, self.reasons = data.shared(_choose)
        return self

    def forward(self, signals: Signals) -> Tensor:
        scaled: Tensor = self.scales(torch.stack([member(signals) for member in self.members], 1))
        return scaled @ self.weights

    @property
    def explains(self) -> bool:
        return any(member.explains for member in self.members or ())

    def explain(self, signals: Signals) -> Ragged:
        return next(member for member in self.members if member.explains).explain(signals)


def _choose(data: Reference) -> tuple[list[Detector], Scales, Tensor, list[str]]:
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
    return members, Scales.of(known[:, kept]), weights, [chosen, *plan.reasons]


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
