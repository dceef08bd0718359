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
    """Maximum softmax probability, as log odds, which rank alike and never saturate.

    Hendrycks and Gimpel, "A Baseline for Detecting Misclassified and Out-of-Distribution Examples
    in Neural Networks", arXiv 1610.02136.

        s = log((1 − p_ŷ) / p_ŷ)

    It has no options.
    """

    name = "msp"
    needs_weights = False

    def forward(self, signals: Signals) -> Tensor:
        return log_odds_against(signals.z)
