"""Weights from classes that are left out in turn, and stand in for unknown inputs."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core.concepts import ConceptHead
from shiftguard.detectors.auto.columns import reads_encoder
from shiftguard.detectors.auto.plan import Plan
from shiftguard.detectors.auto.scales import Scales
from shiftguard.detectors.auto.validation import ValidationSplit
from shiftguard.detectors.base import Detector
from shiftguard.errors import UnsoundError

_PAIRS = 2000  # of a known and an unknown row, from each fold
_USELESS_AUROC = 0.55
_FLATTERY = 2.0  # the factor by which its own classes overstate a model's weight
_CHECKED_ENCODER = 6.0  # the factor on its planned weight, where left-out classes can lower it
_SHARPNESS = 5.0
_STEPS = 100


def weigh(plan: Plan, split: ValidationSplit) -> Tensor:
    """The members' weights, of sum 1. It adds its findings to the plan's reasons."""
    planned, folds = F.normalize(torch.tensor(plan.weights), 1, 0), []
    for fold in split.with_classes_left_out() if plan.leave_classes_out else ():
        with suppress(UnsoundError):  # a fold may keep too little for some member
            folds.append(_margins(fold, plan.members))
    if not folds:
        return planned
    outside = torch.tensor([reads_encoder(member) for member in plan.members])
    planned = F.normalize(planned * torch.where(outside, _CHECKED_ENCODER, 1), 1, 0)
    margins, caution = torch.cat(folds), plan.worth / min(30, len(split.fitting.labels.unique()))
    if split.fitting.probed or isinstance(split.fitting.head, ConceptHead):
        weights = _best_weights(planned, margins, caution)
        found = float(_aurocs(margins @ weights))
        plan.reasons.append(f"Weighed on classes left out in turn, where the AUROC is {found:.1%}.")
        return weights

    # The model was trained on these classes, which flatters its head. So they only drop a useless
    # member, and weigh the model as a whole against the encoder.
    useless = (_aurocs(margins) < _USELESS_AUROC) & ~outside
    if useless.any() and not (useless | outside).all():
        dropped = ", ".join(str(plan.members[at]) for at in useless.nonzero()[:, 0].tolist())
        plan.reasons.append(f"Dropped {dropped}: no better than chance on left-out classes.")
        planned = planned * ~useless
    if not outside.any():
        return planned / planned.sum()
    sides = planned[:, None] * F.one_hot(outside.long())
    mixes = sides / sides.sum(0)
    shares = _best_weights(sides.sum(0), margins @ mixes, caution)
    return mixes @ F.normalize(shares * torch.tensor([1 / _FLATTERY, 1]), 1, 0)


def _margins(fold: ValidationSplit, members: Sequence[Detector]) -> Tensor:
    """[pairs, members]: how far each member puts an unknown row above a known one."""
    known, unknown = (scores.cpu() for scores in fold.scores(members))
    scales, random = Scales.of(known), torch.Generator().manual_seed(0)
    low, high = (x[torch.randint(len(x), (_PAIRS,), generator=random)] for x in (known, unknown))
    above: Tensor = scales(high) - scales(low)
    return above.float()


def _aurocs(margins: Tensor) -> Tensor:
    return (margins.sign().mean(0) + 1) / 2


def _best_weights(planned: Tensor, margins: Tensor, caution: float) -> Tensor:
    """The weights w, of sum 1, that minimise log(1 − smooth AUROC) + caution·KL(w ‖ planned)."""
    logs = start = planned.log()
    for _ in range(_STEPS):
        with torch.enable_grad():
            weights = logs.softmax(0).requires_grad_()
            summed = margins @ weights
            error = (-_SHARPNESS * summed / summed.std().clamp_min(1e-6)).sigmoid().mean()
            slope = torch.autograd.grad((error + 0.003).log(), weights)[0]
        logs = logs - 0.4 * (slope.nan_to_num(0).clamp(-2, 2) + caution * (logs - start))
    return logs.softmax(0)
