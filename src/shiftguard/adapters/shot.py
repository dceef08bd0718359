"""SHOT."""

from torch import Tensor

from shiftguard.adapters._shared.network import Scope
from shiftguard.adapters._shared.optimisers import Optimiser
from shiftguard.adapters._shared.terms import entropy
from shiftguard.adapters.gradient import GradientAdapter, Selection
from shiftguard.parts import Fraction, NonNegative


class Shot(GradientAdapter):
    """SHOT, in its online form: trains all but the head. It assumes balanced classes.

    Liang et al., "Do We Really Need to Access the Source Data? Source Hypothesis Transfer for
    Unsupervised Domain Adaptation", arXiv 2002.08546.

        L = mean H(p) − H(mean p) + β·mean over {max p > c} of −ln p[ŷ]

    It also takes `GradientAdapter`'s `lr`, `momentum`, `layers`, `reset_every`, `prior` and
    `min_rows`.

    Args:
        optimiser: Default "sgd".
        trains: Default "backbone".
        beta: β. Default 0.3.
        min_confidence: c. Default 0.9.

    Raises:
        UnsoundError: The stream starts with a single row, or as `GradientAdapter` does.
    """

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
