"""Maximum softmax probability."""

import torch
from torch import Tensor

from shiftguard.core import Signals
from shiftguard.detectors.base import Detector


def log_odds_against(logits: Tensor) -> Tensor:
    """log((1 − p) / p) for the top probability p: it ranks as −p does, and never saturates."""
    top, label = logits.max(1, keepdim=True)
    return logits.scatter(1, label, -torch.inf).logsumexp(1) - top[:, 0]


class MSP(Detector):
    """Maximum softmax probability (Hendrycks and Gimpel, arXiv 1610.02136), as log odds."""

    name = "msp"

    def forward(self, signals: Signals) -> Tensor:
        return log_odds_against(signals.z)
