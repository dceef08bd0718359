"""MEMO."""

from dataclasses import replace

import torch
from torch import Tensor

from shiftguard.adapters._shared.forked import Seed
from shiftguard.adapters._shared.network import Scope
from shiftguard.adapters._shared.optimisers import Optimiser
from shiftguard.adapters._shared.terms import entropy
from shiftguard.adapters._shared.views import Views, require_images
from shiftguard.adapters.base import Feed
from shiftguard.adapters.gradient import GradientAdapter
from shiftguard.core import Inputs, Signals
from shiftguard.models import TappedModel
from shiftguard.parts import Count, Fraction


class Memo(GradientAdapter):
    """MEMO: one step from the source model for each image, which is answered after it.

    Zhang, Levine and Finn, "MEMO: Test Time Robustness via Adaptation and Augmentation", arXiv
    2110.09506.

        L = H(mean of p over AugMix views of one image)

    Nothing is kept, and every image gets the same random draw. So an answer depends on no other
    row, and freezing changes nothing.

    It also takes `GradientAdapter`'s `lr`, `momentum`, `layers` and `reset_every`.

    Args:
        prior: Default 16 / 17.
        min_rows: Default 1.
        optimiser: Default "sgd".
        trains: Default "all".
        augmentations: The number of views. Default 32.
        seed: Of its random draws. The global generator is never used. Default 0.

    Raises:
        UnsoundError: The inputs are not images, or as `GradientAdapter` does.
    """

    name = "memo"
    prior: Fraction = 16 / 17
    min_rows: Count = 1
    optimiser: Optimiser | None = "sgd"
    trains: Scope = "all"
    augmentations: Count = 32
    seed: Seed = 0

    def bind(self, model: TappedModel) -> None:
        require_images(model, self.name)
        super().bind(model)
        self.views = Views.of(model)

    def default_lr(self, rows: int) -> float:
        return 2.5e-4

    def forward(self, feed: Feed) -> Signals:
        inputs = replace(feed.inputs, keep_output=False).to(feed.model.device, feed.model.dtype)
        rows = [self._answer(inputs[row]) for row in torch.arange(len(inputs))[:, None]]
        output = feed.source.output if feed.inputs.keep_output else None
        return replace(Signals.concatenate(rows), output=output)

    def _answer(self, image: Inputs) -> Signals:
        # No step is ever counted, so every image gets the same draw, whatever came before it.
        views = self.views.augmix(image.main, self.augmentations, self.random(self.seed))
        batch = image[torch.zeros(len(views), dtype=torch.long)].with_main(views)
        weights = self.network.source_weights().requires_grad_()

        def loss() -> Tensor:
            pooled = self.run(batch, weights).z.log_softmax(1).logsumexp(0, keepdim=True)
            return entropy(pooled).sum()

        try:
            self.step(self.gradient(loss, weights), 1)
            return self.run(image, self.weights)
        finally:
            self.weights, self.moments = None, {}

    @property
    def revision(self) -> int:
        return 1
