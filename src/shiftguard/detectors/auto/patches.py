"""Judging an image patch by patch too, since its pooled features hide a small defect."""

from typing import Self

from torch import Tensor

from shiftguard.core import Reference, Signals
from shiftguard.detectors.auto.scales import Scales
from shiftguard.detectors.auto.validation import ValidationSplit
from shiftguard.detectors.patchcore.detector import PatchCore
from shiftguard.parts import Part

SPOT = "an unusual spot"
_LEAD = 1.5


class ByPatch(Part, tag="by-patch"):
    """The larger of the patches' score and the whole image's, on one scale.

    Among images that are alike, the whole image's is mostly noise. Among varied ones, the patches'
    is, as each has some that are new. So one of the two gets a lead.
    """

    detector: PatchCore
    scales: Scales
    lead: float  # of the patches over the whole image, in interquartile ranges

    @classmethod
    def of(cls, data: Reference, split: ValidationSplit) -> Self:
        scales = Scales.of(split.scores([PatchCore()])[0])
        return cls(PatchCore().fit(data), scales, _LEAD if data.classless == "alike" else -_LEAD)

    def forward(self, whole: Tensor, signals: Signals) -> Tensor:
        own: Tensor = self.scales(self.detector.score(signals))
        return own.maximum(whole - self.lead)

    def contributions(
        self, found: dict[str, Tensor], whole: Tensor, signals: Signals
    ) -> dict[str, Tensor]:
        """`found` are those to the `whole` score, which count only where that one leads."""
        score = self(whole, signals)
        by_patch = score > whole - self.lead
        return {cause: x * ~by_patch for cause, x in found.items()} | {SPOT: score * by_patch}
