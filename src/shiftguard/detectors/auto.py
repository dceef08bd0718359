"""The default detector: Mahalanobis++ and fDBD on one scale, summed."""

from typing import Self

import torch
from torch import Tensor

from shiftguard.detectors.base import Detector
from shiftguard.detectors.fdbd import FDBD
from shiftguard.detectors.mahalanobis import MahalanobisPlusPlus
from shiftguard.detectors.reference import Reference
from shiftguard.parts import fitted
from shiftguard.signals import Signals


class AutoDetector(Detector):
    name = "auto"
    needs_head = False

    members: list[Detector] = fitted()
    weights: Tensor = fitted()
    reasons: list[str] = fitted()

    def fit(self, data: Reference) -> Self:
        classifier = data.head and data.head.task == "classification"
        members = [MahalanobisPlusPlus(), FDBD()] if classifier else [MahalanobisPlusPlus()]
        aside = data.shuffled() < len(data) // 4
        trial = data[~aside]
        scores = torch.stack([data[aside].map(x.fresh().fit(trial)) for x in members])
        self.weights = 1 / (scores.quantile(0.75, 1) - scores.quantile(0.25, 1)).clamp_min(1e-12)
        self.members = [member.fit(data) for member in members]
        self.reasons = []
        return self

    def forward(self, signals: Signals) -> Tensor:
        return torch.stack([member(signals) for member in self.members], 1) @ self.weights
