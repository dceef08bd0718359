"""Which detectors `auto` starts from, judged by what the normal data shows."""

from dataclasses import dataclass, field

from shiftguard.core import Reference
from shiftguard.core.concepts import ConceptHead
from shiftguard.core.signals import ENCODER
from shiftguard.detectors.ap_ood.detector import APOOD
from shiftguard.detectors.auto.breadth import encoder_trust
from shiftguard.detectors.auto.columns import OnColumns, inner_columns
from shiftguard.detectors.auto.kernel_probe import KernelProbe
from shiftguard.detectors.base import Detector, has_negative_features
from shiftguard.detectors.energy import Energy
from shiftguard.detectors.fdbd import FDBD
from shiftguard.detectors.fold import Fold
from shiftguard.detectors.gradpca.detector import GradPCA
from shiftguard.detectors.knn import KNN
from shiftguard.detectors.mahalanobis import (
    Mahalanobis,
    MahalanobisPlusPlus,
    RelativeMahalanobis,
    has_class_statistics,
)
from shiftguard.detectors.max_logit import MaxLogit
from shiftguard.detectors.mcm import MCM
from shiftguard.detectors.msp import MSP
from shiftguard.detectors.react import ReAct
from shiftguard.detectors.scale import Scale
from shiftguard.detectors.vim import ViM
from shiftguard.models.patches import places_of

Weighted = list[tuple[Detector, float]]

_BANK = 5000
_ROWS_FOR_A_CLASS = 5
_MANY_CLASSES = 200
_NEGATIVES_SHARE = 1.0  # as much as all the other members
_TEXTS = 30  # fewer give ap-ood no scale


@dataclass
class Plan:
    """The shares of the members on the model's last layer add up to 1."""

    members: list[Detector] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    leave_classes_out: bool = False  # to stand in for unknown inputs
    encoder_share: float = 0.5  # where no left-out class can show that the encoder is weak
    worth: float = 1.0  # of these weights, in classes, against those that are left out
    unweighed: Weighted = field(default_factory=list)  # left-out classes say nothing of these

    def add(self, share: float, *weighted: tuple[Detector, float]) -> None:
        total = sum(weight for _, weight in weighted)
        for member, weight in weighted:
            self.members.append(member)
            self.weights.append(share * weight / total)


def plan_for(data: Reference, fitting: Reference) -> Plan:
    """Every member must be sound on `fitting` too, a part of `data`."""
    plan = _on_last_layer(data, fitting)
    if inner := inner_columns(data.first):
        share = 0.05 if isinstance(data.head, ConceptHead) else 0.2
        plan.add(share, (OnColumns(MahalanobisPlusPlus(), inner), 1))
        if plan.leave_classes_out and data.probed:
            plan.add(0.1, (OnColumns(RelativeMahalanobis(), inner), 1))
    if ENCODER in data.first.extras:
        add_encoder(plan, data, fitting)
    return plan


def add_encoder(plan: Plan, data: Reference, fitting: Reference) -> None:
    members: list[Detector] = [MahalanobisPlusPlus()]
    if _maps_classes(fitting) and len(fitting.labels.unique()) < _MANY_CLASSES:
        members.append(KernelProbe())
    trust = encoder_trust(data)
    plan.add(plan.encoder_share * trust, *((OnColumns(x, (ENCODER,)), 1) for x in members))
    if trust < 0.5:
        plan.reasons.append("The encoder sees less in the normal rows than the model does.")


def _on_last_layer(data: Reference, fitting: Reference) -> Plan:
    plan = Plan()
    distances: Weighted = [(MahalanobisPlusPlus(), 2), (KNN(bank_size=_BANK), 1)]
    logits = data.first.logits
    if logits is None and _has_words(data) and len(fitting) >= _TEXTS:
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

    if isinstance(data.head, ConceptHead):
        return _on_concepts(data.head, fitting)

    classes, typical = data.classes, _typical_rows(data)
    covered = int((data.labels.bincount() >= max(2, typical / 10)).sum())
    head_share = 0.5
    if typical < _ROWS_FOR_A_CLASS:
        head_share, plan.encoder_share, distances = 0.83, 0.25, distances[:1]
        plan.reasons.append("A class has too few rows to map it, so the head leads.")
    elif covered < classes / 2:
        head_share = 0.1
        plan.reasons.append(f"The data shows {covered} of {classes} classes, so distances lead.")
    elif data.probed and _maps_classes(fitting):
        plan.add(0.25, *distances)
        plan.add(0.75, *_between_classes(fitting))
        plan.leave_classes_out = True
        return plan
    elif classes < 5 and not data.probed:
        # Training squeezed the features onto a few directions, which is all that knn would see.
        plan.add(1, (MahalanobisPlusPlus(), 1), (Mahalanobis(), 1))
        plan.reasons.append(f"A head of {classes} classes sees little, so what it ignores counts.")
        return plan
    elif classes < 5:
        head_share = 0.05
        plan.reasons.append(f"A probe of {classes} classes sees little, so distances lead.")
    else:
        plan.leave_classes_out = _maps_classes(fitting)
        plan.reasons.append(f"A class has about {typical} rows, so head and distances count alike.")

    several = len(fitting.labels.unique()) > 1
    if data.head and typical >= _ROWS_FOR_A_CLASS and several and classes < _MANY_CLASSES:
        distances.append((GradPCA(), 0.5))
    plan.add(1 - head_share, *distances)
    plan.add(head_share, *_on_head(data, plan.reasons))
    return plan


def _on_concepts(head: ConceptHead, fitting: Reference) -> Plan:
    """A general embedding varies in much that is no class, so the names see more than distances."""
    plan = Plan(leave_classes_out=_maps_classes(fitting), encoder_share=0.25, worth=3.0)
    plan.reasons.append("The classifier is zero-shot, so the match with the class names leads.")
    plan.add(0.75, (MaxLogit(), 4), *([(MCM(), 1)] if head.negatives is None else []))
    plan.add(0.1, (MahalanobisPlusPlus(), 1))
    if plan.leave_classes_out:
        plan.add(0.05, (RelativeMahalanobis(normalise=True), 1))
        if head.classes < _MANY_CLASSES:
            plan.add(0.1, (KernelProbe(), 1))
    if head.negatives is not None:
        plan.unweighed.append((MCM(), _NEGATIVES_SHARE))
        plan.reasons.append(f"mcm weighs them against {len(head.negatives):,} negative names.")
    return plan


def _has_words(data: Reference) -> bool:
    """`compare` may have gathered an image's tokens too, for another detector."""
    key = APOOD().source.key
    return key in data.first.extras and places_of(key) not in data.first.extras


def _typical_rows(data: Reference) -> int:
    """The size of a typical row's class: a few stray predictions do not lower it."""
    return int(data.labels.bincount()[data.labels].median())


def _maps_classes(data: Reference) -> bool:
    """Two classes show nothing of what lies between classes, and none of them can be left out."""
    sizes = data.labels.bincount()
    return int((sizes >= _ROWS_FOR_A_CLASS).sum()) > 2 and has_class_statistics(data)


def _between_classes(data: Reference) -> Weighted:
    weighted: Weighted = [(RelativeMahalanobis(normalise=True), 1)]
    if data.classes < _MANY_CLASSES:
        weighted.append((KernelProbe(), 2))
    sample = data.sample(256)
    lengths = sample.map(lambda signals: signals.features.norm(dim=1))
    if lengths.std() > 0.01 * lengths.mean():
        weighted.append((RelativeMahalanobis(), 0.3))
    top_logits = sample.map(lambda signals: signals.z.amax(1))
    return [*weighted, (ViM() if top_logits.min() > 0 else Energy(), 1)]


def _on_head(data: Reference, reasons: list[str]) -> Weighted:
    if data.head is None:
        reasons.append("The head is not linear, so its logits count and not its weights.")
        # Logits that were read from probabilities have no level, only differences.
        levels = data.sample(64).map(lambda signals: signals.z.logsumexp(1))
        return [(MSP(), 1)] if levels.abs().max() < 0.05 else [(MaxLogit(), 2), (MSP(), 1)]
    if data.classes < _MANY_CLASSES:
        return [(FDBD(), 1), (Energy(), 1)]
    signed = has_negative_features(data, rows=len(data))
    shaped = ReAct() if signed else Scale()
    reasons.append(
        f"With {data.classes:,} classes, curvature is telling; the features are "
        f"{'signed' if signed else 'non-negative'}, which suits {shaped.name}."
    )
    return [(FDBD(), 2), (Fold(0.2), 2), (Fold(0.2, divisor="none"), 1), (shaped, 1)]
