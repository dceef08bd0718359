"""Detectors that read the logits alone, and need no fitting."""

import torch
from torch import Tensor

from shiftguard.detectors.base import Detector
from shiftguard.parts import Count, Positive
from shiftguard.signals import Signals


def log_odds_against(logits: Tensor) -> Tensor:
    """log((1 − p) / p) for the top probability p: it ranks as −p does, and never saturates."""
    top, label = logits.max(1, keepdim=True)
    return logits.scatter(1, label, -torch.inf).logsumexp(1) - top[:, 0]


class MSP(Detector):
    """Maximum softmax probability (Hendrycks and Gimpel, arXiv 1610.02136), as log odds."""

    name = "msp"

    def forward(self, signals: Signals) -> Tensor:
        return log_odds_against(signals.z)


class MaxLogit(Detector):
    """s = −max z (Hendrycks et al., arXiv 1911.11132)."""

    name = "max-logit"

    def forward(self, signals: Signals) -> Tensor:
        return -signals.z.amax(1)


class Energy(Detector):
    """s = −T·LSE(z / T) (Liu et al., arXiv 2010.03759)."""

    name = "energy"
    temperature: Positive = 1.0

    def forward(self, signals: Signals) -> Tensor:
        return -self.temperature * (signals.z / self.temperature).logsumexp(1)


class GEN(Detector):
    """s = Σ pᵞ(1 − p)ᵞ over the top classes (Liu, Lochman and Zach, CVPR 2023)."""

    name = "gen"
    gamma: Positive = 0.1
    top: Count = 100

    def forward(self, signals: Signals) -> Tensor:
        logits = signals.z
        total = logits.logsumexp(1, keepdim=True)
        log_p = logits.topk(min(self.top, logits.shape[1])).values - total
        # The top probability can round to 1, so its complement comes from the other classes.
        log_rest = log_p[:, :1] + log_odds_against(logits)[:, None]
        log_not_p = torch.cat([log_rest, (1 - log_p[:, 1:].exp()).log()], 1)
        return (self.gamma * (log_p + log_not_p)).exp().sum(1)
