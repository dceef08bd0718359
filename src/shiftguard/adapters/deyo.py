"""DeYO."""

from dataclasses import replace

from torch import Tensor

from shiftguard.adapters._shared.forked import Seed
from shiftguard.adapters._shared.network import Scope
from shiftguard.adapters._shared.terms import confidence_weight, entropy, is_confident
from shiftguard.adapters._shared.views import require_images, shuffle_tiles
from shiftguard.adapters.gradient import GradientAdapter, Selection
from shiftguard.models import TappedModel
from shiftguard.parts import Count, Fraction, NonNegative


class Deyo(GradientAdapter):
    """DeYO: entropy minimisation on the images whose label rests on their shape.

    Lee et al., "Entropy is not Enough for Test-Time Adaptation: From the Perspective of
    Disentangled Factors", arXiv 2403.07366.

        PLPD = p(x)[ŷ] − p(x with its tiles shuffled)[ŷ]        S = {H < 0.5·ln K and PLPD > 0.2}
        L = mean over S of (exp(E − H) + exp(PLPD))·H

    It also takes `GradientAdapter`'s `lr`, `optimiser`, `momentum`, `layers`, `reset_every`,
    `prior` and `min_rows`.

    Args:
        trains: Default "lower-norms".
        entropy_limit: The filter's limit on H, as a share of ln K. Default 0.5.
        entropy_margin: E, as a share of ln K. Default 0.4.
        min_plpd: The filter's limit on PLPD. Default 0.2.
        grid: The tiles along each side. Default 4.
        seed: Of its random draws. The global generator is never used. Default 0.

    Raises:
        UnsoundError: The inputs are not images, or as `GradientAdapter` does.
    """

    name = "deyo"
    trains: Scope = "lower-norms"
    entropy_limit: NonNegative = 0.5
    entropy_margin: NonNegative = 0.4
    min_plpd: Fraction = 0.2
    grid: Count = 4
    seed: Seed = 0

    def bind(self, model: TappedModel) -> None:
        require_images(model, self.name)
        super().bind(model)

    def select(self, selection: Selection) -> Selection:
        selection = selection[is_confident(selection.logits, self.entropy_limit)]
        if not len(selection):
            return selection
        shapeless = selection.viewed(lambda x: shuffle_tiles(x, self.grid, self.random(self.seed)))
        confidence, label = selection.logits.softmax(1).max(1, keepdim=True)
        plpd = (confidence - shapeless.softmax(1).gather(1, label))[:, 0]
        emphasis = confidence_weight(selection.logits, self.entropy_margin) + plpd.exp()
        return replace(selection, emphasis=emphasis)[plpd > self.min_plpd]

    def loss(self, selection: Selection) -> Tensor:
        return (selection.emphasis * entropy(selection.traced().z)).mean()
