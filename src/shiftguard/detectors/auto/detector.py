"""The default detector."""

from contextlib import suppress
from dataclasses import replace
from typing import Self

import torch

from shiftguard.core import Reference
from shiftguard.detectors.ap_ood.detector import APOOD
from shiftguard.detectors.auto.columns import feature_columns, reads_encoder
from shiftguard.detectors.auto.evidence import weigh
from shiftguard.detectors.auto.for_texts import SentenceEnsemble
from shiftguard.detectors.auto.patches import ByPatch
from shiftguard.detectors.auto.plan import plan_for
from shiftguard.detectors.auto.sentences import BySentence
from shiftguard.detectors.auto.taught import Taught
from shiftguard.detectors.auto.validation import ValidationSplit
from shiftguard.errors import UnsoundError, require
from shiftguard.models import Need, TappedModel
from shiftguard.models.inner import inner_layers
from shiftguard.models.patches import Patches

_LEAST_WEIGHT = 0.015


class AutoDetector(SentenceEnsemble):
    """Several cheap detectors on one scale, weighed by how well they find left-out classes.

        s = Σ_k w_k · (s_k − median_k) / IQR_k,        with far tails damped

    Some read an image model's inner layers, or a second encoder's features. A row on which one
    member, or the length of the features, is far outside all that in-distribution rows show gets a
    high score whatever the others say. Outliers raise the score of rows like them, and lower none.
    Images without classes are judged by `patchcore` too, and get the larger of the two scores.
    A text of several sentences is judged by its oddest one too, with an allowance for their number.
    It sees only the fitting rows, so the conformal guarantee holds whatever it chooses. It has no
    options.

    Attributes:
        reasons: What it chose, and why.

    Raises:
        ShiftguardError: There are fewer than 4 rows to fit on.
    """

    name = "auto"

    def wishes(self, model: TappedModel) -> tuple[Need, ...]:
        if model.modality.few_tokens and not model.answers:
            with suppress(UnsoundError):
                return APOOD().needs(model)
        return () if model.modality.few_tokens else (*inner_layers(model), Patches(wished=True))

    def reads_outliers(self, data: Reference) -> bool:
        return True

    def fit(self, data: Reference) -> Self:
        require(len(data) >= 4, f"auto needs 4 rows to fit on, and has {len(data)}. Add data.")
        chosen = data.shared(_choose)
        for name in self.fields():
            setattr(self, name, getattr(chosen, name))
        return self


def _choose(given: Reference) -> SentenceEnsemble:
    # No member sees the outliers: trained on one kind, it could lose sight of the others.
    data = replace(given, outliers=None) if given.outliers else given
    split, chosen = ValidationSplit.of(data), SentenceEnsemble()
    plan = plan_for(data, split.fitting)
    weights = weigh(plan, split)
    plan.members += [member for member, _ in plan.unweighed]
    weights = torch.cat([weights, weights.new_tensor([share for _, share in plan.unweighed])])
    kept = (weights > _LEAST_WEIGHT).nonzero()[:, 0].tolist()
    usual = chosen.assemble([plan.members[at] for at in kept], weights[kept], data, split)
    chosen.sentences = BySentence.of(data, split.known, usual)
    chosen.reasons += plan.reasons
    if any(map(reads_encoder, plan.members)) and not any(map(reads_encoder, chosen.members)):
        chosen.reasons.append("The encoder adds nothing here, so fit without it.")
    if data.classless and not data.probed:
        chosen.patches = ByPatch.of(data, split)
        chosen.reasons.append("The images have no classes, so their patches are judged too.")
    if given.outliers:
        chosen.taught = Taught.from_outliers(given, feature_columns(data.first))
        chosen.reasons.append(
            f"Rows like the {len(given.outliers):,} outliers score higher. Each is found from the "
            f"others with an AUROC of {chosen.taught.auroc:.1%}."
        )
    return chosen
