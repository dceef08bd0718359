"""Maximum concept matching."""

from typing import Self

from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Reference, Signals
from shiftguard.core.concepts import ConceptHead
from shiftguard.detectors.base import Detector
from shiftguard.detectors.msp import log_odds_against
from shiftguard.parts import Positive, fitted


class MCM(Detector):
    """Maximum concept matching, for zero-shot classifiers. With negative names, it is NegLabel.

    Ming et al., "Delving into Out-of-Distribution Detection with Vision-Language Representations",
    arXiv 2211.13445. Jiang et al., "Negative Label Guided OOD Detection with Pretrained
    Vision-Language Models", arXiv 2403.20078.

        s = log((1 − q) / q),        with a_c = cos(h, w_c) / τ
        q = max_c exp(a_c) / Σ_classes exp(a_c)                                   (MCM)
        q = Σ_classes exp(a_c) / (Σ_classes exp(a_c) + Σ_negatives exp(a_n))      (NegLabel)

    The log odds rank as −q does. Of any other linear head, the rows stand for the concepts.

    Args:
        temperature: τ. By default 1 or, with negatives, the model's own, which is 0.01 for CLIP.
    """

    name = "mcm"
    temperature: Positive | None = None

    concepts: Tensor = fitted()  # [classes, width], of length 1 / τ
    negatives: Tensor | None = fitted()

    def fit(self, data: Reference) -> Self:
        head = data.linear_head()
        negatives = head.negatives if isinstance(head, ConceptHead) else None
        own = 1.0 if negatives is None else 1 / float(head.weight[0].norm())
        temperature = self.temperature or own
        self.concepts = F.normalize(head.weight, dim=1) / temperature
        self.negatives = None if negatives is None else F.normalize(negatives, dim=1) / temperature
        return self

    def forward(self, signals: Signals) -> Tensor:
        unit = F.normalize(signals.features, dim=1)
        matches = unit @ self.concepts.T
        if self.negatives is None:
            return log_odds_against(matches)
        return (unit @ self.negatives.T).logsumexp(1) - matches.logsumexp(1)
