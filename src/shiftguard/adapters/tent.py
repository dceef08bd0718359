"""Tent."""

from torch import Tensor

from shiftguard.adapters._shared.terms import entropy
from shiftguard.adapters.gradient import GradientAdapter, Selection


class Tent(GradientAdapter):
    """Tent: lowers the entropy H of the predictions p by training the normalisation layers.

    Wang et al., "Tent: Fully Test-Time Adaptation by Entropy Minimization", arXiv 2006.10726.

        L = mean H(p),      over the scale and shift of the normalisation layers

    Each batch is answered, and then one step is taken on it. Nothing anchors the weights to the
    source, so set `reset_every` on a long stream.

    It takes `GradientAdapter`'s `lr`, `optimiser`, `momentum`, `trains`, `layers`,
    `reset_every`, `prior` and `min_rows`.

    Raises:
        UnsoundError: The model has no normalisation layer, or no classes that exclude each other.

    Examples:
        >>> import torch, shiftguard as sg
        >>> network = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 3))
        >>> logits = sg.adapt(network, sg.adapters.Tent(lr=1e-4))(torch.randn(64, 8))
    """

    name = "tent"

    def loss(self, selection: Selection) -> Tensor:
        return entropy(selection.traced().z).mean()
