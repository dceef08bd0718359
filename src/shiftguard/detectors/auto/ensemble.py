"""Several detectors as one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shiftguard.core import Ragged, Reference, Signals
from shiftguard.detectors.auto.columns import OnColumns, reads_encoder
from shiftguard.detectors.auto.patches import SPOT, ByPatch
from shiftguard.detectors.auto.scales import Envelope, Scales, log_lengths
from shiftguard.detectors.auto.taught import CAUSE, Taught
from shiftguard.detectors.auto.validation import ValidationSplit
from shiftguard.detectors.base import Detector
from shiftguard.models import Need, TappedModel
from shiftguard.parts import fitted


class Ensemble(Detector):
    """The weighted sum of its members' scaled scores, or their envelope, and what outliers taught.

    An adapter compares its corrections on features and logits alone. In such signals, a member
    that reads another column counts as it does for a typical normal row.
    """

    needs_head = False

    members: list[Detector] = fitted()
    scales: Scales = fitted()
    weights: Tensor = fitted()
    reasons: list[str] = fitted()
    envelope: Envelope | None = fitted()  # None in guards of the first release
    taught: Taught | None = fitted()
    patches: ByPatch | None = fitted()

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        needs = [need for member in self._detectors for need in member.needs(model)]
        return tuple(need for at, need in enumerate(needs) if need not in needs[:at])

    def assemble(
        self, members: list[Detector], weights: Tensor, data: Reference, split: ValidationSplit
    ) -> Tensor:
        """Fits the members on `data`, and their scales on the rows that `split` sets aside.

        Returns the scores of those rows.
        """
        scores = split.scores(members)[0]
        self.members = [member.fit(data) for member in members]
        self.weights = (weights / weights.sum()).to(scores)
        self.scales = Scales.of(scores)
        scaled = self.scales(scores)
        values = torch.cat([scaled, split.known.map(log_lengths)], 1)
        sums: Tensor = scaled @ self.weights
        self.envelope = Envelope.of(values, sums)
        for at, member in enumerate(members):
            # These get no more than their weight: a mere blur takes inner layers far out.
            if isinstance(member, OnColumns):
                self.envelope.margins[at] = 1e30
        shares = sorted(zip(self.weights.tolist(), map(str, members), strict=True), reverse=True)
        self.reasons = [", ".join(f"{share:.0%} {name}" for share, name in shares)]
        return sums

    def forward(self, signals: Signals) -> Tensor:
        whole = self._bounded(signals, self._scaled(signals))
        return self._with_patches(whole, signals) + self._lift(signals)

    def contributions(self, signals: Signals) -> dict[str, Tensor]:
        scaled = self._scaled(signals)
        whole = self._bounded(signals, scaled)
        found = {"far outside the normal range": whole - scaled @ self.weights}
        for member, added in zip(self.members, (scaled * self.weights).T, strict=True):
            found[_cause(member)] = added + found.get(_cause(member), 0)
        if self.patches and self.patches.detector.can_read(signals):
            found = self.patches.contributions(found, whole, signals)
        return found | ({CAUSE: self.taught(signals)} if self.taught else {})

    @property
    def explains(self) -> bool:
        return any(member.explains for member in self.members or ())

    def explain(self, signals: Signals) -> Ragged:
        return next(member for member in self.members if member.explains).explain(signals)

    @property
    def has_heatmap(self) -> bool:
        return any(member.has_heatmap for member in self._detectors)

    def heatmap(self, signals: Signals) -> Tensor:
        return next(member for member in self._detectors if member.has_heatmap).heatmap(signals)

    @property
    def _detectors(self) -> list[Detector]:
        return [*(self.members or ()), *([self.patches.detector] if self.patches else [])]

    def _with_patches(self, whole: Tensor, signals: Signals) -> Tensor:
        if self.patches is None or not self.patches.detector.can_read(signals):
            return whole
        score: Tensor = self.patches(whole, signals)
        return score

    def _scaled(self, signals: Signals) -> Tensor:
        scores = [
            self.scales.medians[at].expand(signals.features.shape[0])
            if isinstance(member, OnColumns) and not _has(signals, member.columns)
            else member.score(signals)
            for at, member in enumerate(self.members)
        ]
        scaled: Tensor = self.scales(torch.stack(scores, 1))
        return scaled

    def _bounded(self, signals: Signals, scaled: Tensor) -> Tensor:
        total = scaled @ self.weights
        if self.envelope is None:
            return total
        return total.maximum(self.envelope(torch.cat([scaled, log_lengths(signals)], 1)))

    def _lift(self, signals: Signals) -> Tensor | float:
        return self.taught(signals) if self.taught and self.taught.can_read(signals) else 0.0


def _has(signals: Signals, columns: Sequence[str]) -> bool:
    return all(name in signals.extras for name in columns)


def _cause(member: Detector) -> str:
    if reads_encoder(member):
        return "odd to the second encoder"
    if isinstance(member, OnColumns):
        return "unusual textures or colours (inner layers)"
    if member.has_heatmap:
        return SPOT
    if member.explains:
        return "unusual words"
    return "low confidence of the head" if member.needs_head else "far from the normal rows"
