"""DeYO: entropy is not enough for test-time adaptation (arXiv 2403.07366).

PLPD = p(x)[ŷ] − p(x with its tiles shuffled)[ŷ]        S = {H < 0.5·ln K and PLPD > 0.2}
L = mean over S of (exp(E − H) + exp(PLPD))·H
"""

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
    name = "deyo"
    trains: Scope = "lower-norms"
    entropy_limit: NonNegative = 0.5  # of the filter, as a share of ln K
    entropy_margin: NonNegative = 0.4  # the weight's E, likewise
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
