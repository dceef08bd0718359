"""SAR."""

from torch import Tensor

from shiftguard.adapters._shared.network import Scope
from shiftguard.adapters._shared.optimisers import Optimiser
from shiftguard.adapters._shared.terms import entropy, is_confident
from shiftguard.adapters.gradient import GradientAdapter, Selection
from shiftguard.parts import NonNegative, streaming


class Sar(GradientAdapter):
    """SAR: sharpness-aware entropy minimisation on reliable rows.

    Niu et al., "Towards Stable Test-Time Adaptation in Dynamic Wild World", arXiv 2302.12400.

        S₁ = {H < E}        e = ρ·g / ‖g‖,  with g the gradient of mean H over S₁
        S₂ = the rows of S₁ that still have H < E at θ + e

    The step takes the gradient of mean H over S₂ at θ + e. If that loss's moving mean falls very
    low, the model has collapsed, and it starts again.

    It also takes `GradientAdapter`'s `lr`, `momentum`, `layers`, `reset_every`, `prior` and
    `min_rows`.

    Args:
        optimiser: Default "sgd".
        trains: Default "lower-norms".
        entropy_limit: E, as a share of ln K. Default 0.4.
        rho: ρ. Default 0.05.
        restart_below: By default 0.2·min(1, K / 1000). The paper's 0.2 is for 1,000 classes, and a
            healthy model with few would stay below it.

    Raises:
        UnsoundError: As `GradientAdapter` does.
    """

    name = "sar"
    optimiser: Optimiser | None = "sgd"
    trains: Scope = "lower-norms"
    entropy_limit: NonNegative = 0.4
    rho: NonNegative = 0.05
    restart_below: NonNegative | None = None

    mean_loss: float | None = streaming()

    def default_lr(self, rows: int) -> float:
        return super().default_lr(max(2, rows))

    def select(self, selection: Selection) -> Selection:
        return selection[is_confident(selection.logits, self.entropy_limit)]

    def loss(self, selection: Selection) -> Tensor:
        return entropy(selection.traced().z).mean()

    def learn(self, selection: Selection) -> None:
        if not len(selection):
            return
        slope = self.gradient(lambda: self.loss(selection), selection.weights)
        uphill = (selection.weights + self.rho * slope / (slope.norm() + 1e-12)).requires_grad_()
        signals = selection.at(uphill)
        reliable = is_confident(signals.z, self.entropy_limit)
        if not reliable.any():
            return
        gradient = self.gradient(lambda: entropy(signals.z[reliable]).mean(), uphill)
        self.step(gradient, len(selection.batch))
        loss = float(entropy(signals.z[reliable]).mean())
        self.mean_loss = loss if self.mean_loss is None else 0.9 * self.mean_loss + 0.1 * loss
        usual = 0.2 * min(1, self.classes / 1000)
        if self.mean_loss < (usual if self.restart_below is None else self.restart_below):
            self.restart()
