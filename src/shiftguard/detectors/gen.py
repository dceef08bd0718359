"""Generalised entropy."""

import torch
from torch import Tensor

from shiftguard.core import Signals
from shiftguard.detectors.base import Detector
from shiftguard.detectors.msp import log_odds_against
from shiftguard.parts import Count, Positive


class GEN(Detector):
    """GEN: the generalised entropy of the most likely classes.

    Liu, Lochman and Zach, "GEN: Pushing the Limits of Softmax-Based Out-of-Distribution Detection",
    CVPR 2023.

        s = Σ pᵞ(1 − p)ᵞ

    Args:
        gamma: γ. Default 0.1.
        top: How many of the most likely classes are summed. Default 100.
    """

    name = "gen"
    needs_weights = False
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
