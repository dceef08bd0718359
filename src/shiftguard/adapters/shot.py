"""SHOT: source hypothesis transfer (arXiv 2002.08546), in its online form.

    L = mean H(p) − H(mean p) + β·mean over {max p > 0.9} of −ln p[ŷ]

The head is frozen, and everything before it is trained.
"""

from torch import Tensor

from shiftguard.adapters._shared.network import Scope
from shiftguard.adapters._shared.optimisers import Optimiser
from shiftguard.adapters._shared.terms import entropy
from shiftguard.adapters.gradient import GradientAdapter, Selection
from shiftguard.parts import Fraction, NonNegative


class Shot(GradientAdapter):
    name = "shot"
    needs_company = True
    optimiser: Optimiser | None = "sgd"
    trains: Scope = "backbone"
    beta: NonNegative = 0.3
    min_confidence: Fraction = 0.9

    def default_lr(self, rows: int) -> float:
        return 1e-3 * min(1, rows / 64)

    def loss(self, selection: Selection) -> Tensor:
        logits = selection.traced().z
        mean = logits.softmax(1).mean(0)
        log_confidence = logits.log_softmax(1).amax(1)
        sure = log_confidence.exp() > self.min_confidence
        self_training = -(log_confidence * sure).sum() / sure.sum().clamp_min(1)
        diversity = -(mean * (mean + 1e-5).log()).sum()
        return entropy(logits).mean() - diversity + self.beta * self_training
