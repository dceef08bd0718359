"""Which detectors `auto` starts from, judged by what the normal data shows."""

from dataclasses import dataclass, field

from shiftguard.core import Reference
from shiftguard.detectors.ap_ood.detector import APOOD
from shiftguard.detectors.base import Detector, has_negative_features
from shiftguard.detectors.energy import Energy
from shiftguard.detectors.fdbd import FDBD
from shiftguard.detectors.fold import Fold
from shiftguard.detectors.gradpca.detector import GradPCA
from shiftguard.detectors.knn import KNN
from shiftguard.detectors.mahalanobis import Mahalanobis, MahalanobisPlusPlus
from shiftguard.detectors.max_logit import MaxLogit
from shiftguard.detectors.msp import MSP
from shiftguard.detectors.react import ReAct
from shiftguard.detectors.scale import Scale

_BANK = 5000
_ROWS_FOR_A_CLASS = 5
_MANY_CLASSES = 200
_TEXTS = 30  # fewer give ap-ood no scale


@dataclass
class Plan:
    members: list[Detector] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    leave_classes_out: bool = False  # to stand in for unknown inputs

    def add(self, share: float, *weighted: tuple[Detector, float]) -> None:
        total = sum(weight for _, weight in weighted)
        for member, weight in weighted:
            self.members.append(member)
            self.weights.append(share * weight / total)


def plan_for(data: Reference, fitting: Reference) -> Plan:
    """Every member must be sound on `fitting` too, a part of `data`."""
    plan = Plan()
    distances: list[tuple[Detector, float]] = [
        (MahalanobisPlusPlus(), 2),
        (KNN(bank_size=_BANK), 1),
    ]
    logits = data.first.logits
    if logits is None and APOOD().source.key in data.first.extras and len(fitting) >= _TEXTS:
        plan.add(1, (APOOD(), 2), (Mahalanobis(), 1))
        plan.reasons.append("The texts have no classes, so their tokens are judged too.")
        return plan
    # Without a linear head, only the labels show whether the logits choose a class.
    if not (
        data.head.task == "classification"
        if data.head
        else logits is not None and data.labels.any()
    ):
        plan.add(1, *distances)
        plan.reasons.append("There are no classes, so only distances to normal rows count.")
        return plan

    classes, sizes = data.classes, data.labels.unique(return_counts=True)[1]
    # The size of a typical row's class: a few stray predictions do not lower it.
    typical = int(sizes.repeat_interleave(sizes).median())
    covered = int((sizes >= max(2, typical / 10)).sum())
    head_share = 0.5
    if typical < _ROWS_FOR_A_CLASS:
        head_share, distances = 0.83, distances[:1]
        plan.reasons.append("A class has too few rows to map it, so the head leads.")
    elif covered < classes / 2:
        head_share = 0.1
        plan.reasons.append(f"The data shows {covered} of {classes} classes, so distances lead.")
    elif classes < 5 and not data.probed:
        # Training squeezed the features onto a few directions, which is all that knn would see.
        plan.add(1, (MahalanobisPlusPlus(), 1), (Mahalanobis(), 1))
        plan.reasons.append(f"A head of {classes} classes sees little, so what it ignores counts.")
        return plan
    elif classes < 5:
        head_share = 0.12 * (classes - 1)
        plan.reasons.append(f"A probe of {classes} classes sees little, so distances lead.")
    else:
        plan.reasons.append(f"A class has about {typical} rows, so head and distances count alike.")
    plan.leave_classes_out = head_share >= 0.5 and len(fitting.labels.unique()) >= 5

    if data.head is None:
        plan.add(1 - head_share, *distances)
        plan.add(head_share, *_of_logits_alone(data))
        plan.reasons.append("The head is not linear, so its logits count and not its weights.")
        return plan
    several = len(fitting.labels.unique()) > 1
    if typical >= _ROWS_FOR_A_CLASS and several and classes < _MANY_CLASSES:
        distances.append((GradPCA(), 0.5))
    plan.add(1 - head_share, *distances)
    if classes < _MANY_CLASSES:
        plan.add(head_share, (FDBD(), 1), (Energy(), 1))
        return plan
    signed = has_negative_features(data, rows=len(data))
    shaped = ReAct() if signed else Scale()
    plan.add(head_share, (FDBD(), 2), (Fold(0.2), 2), (Fold(0.2, divisor="none"), 1), (shaped, 1))
    plan.reasons.append(
        f"With {classes:,} classes, curvature is telling; the features are "
        f"{'signed' if signed else 'non-negative'}, which suits {shaped.name}."
    )
    return plan


def _of_logits_alone(data: Reference) -> list[tuple[Detector, float]]:
    """Logits that were read from probabilities have no level, only differences."""
    levels = data.sample(64).map(lambda signals: signals.z.logsumexp(1))
    return [(MSP(), 1)] if levels.abs().max() < 0.05 else [(MaxLogit(), 2), (MSP(), 1)]
