"""A user's detector, as in docs/extending.md. The names of module and class are in its guard."""

import torch

import shiftguard as sg
from shiftguard.parts import Positive, fitted


class DistanceToMean(sg.detectors.Detector):
    name = "distance-to-mean"
    needs_head = False
    p: Positive = 2.0

    mean: torch.Tensor = fitted()

    def fit(self, data):
        self.mean = data.mean()
        return self

    def forward(self, signals):
        return (signals.features - self.mean).norm(self.p, dim=1)
