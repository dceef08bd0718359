"""PatchCore."""

from typing import Literal, Self

from torch import Tensor

from shiftguard.core import Reference, Signals
from shiftguard.core.signals import HEATMAP
from shiftguard.detectors.base import Detector
from shiftguard.detectors.patchcore.bank import PatchBank
from shiftguard.errors import UnsoundError
from shiftguard.models import Need, TappedModel
from shiftguard.models.patches import Patches
from shiftguard.parts import Count, fitted

# The bank's size and width, for a coreset and for a sample.
_BANKS = {"coreset": (2048, 128), "sample": (4096, 256)}
_MANY_PATCHES = 1024  # in an image, which then gets twice the bank


class PatchCore(Detector):
    """The distance of an image's oddest patches to the nearest normal patch. It gives a heatmap.

    Roth et al., "Towards Total Recall in Industrial Anomaly Detection", arXiv 2106.08265. x_p is
    the feature of patch p, in which each layer's part has length 1, and b is a patch of the bank.

        d_p = min_b √(‖x_p − b‖² + r_b / 2) − u_p        s = the mean of the largest d_p

    u_p is how much higher d is at that place in normal images than elsewhere, as at an edge,
    up to the spread of d at a typical place.
    The heatmap is d. It covers the whole image, whatever the model's preprocessing crops, and a
    long image is cut into tiles. The paper has no r and no u, and reweights the score.

    Args:
        layers: The paths of the modules to read, the finest first. By default a vision
            transformer's last block, or a ConvNet's stages with strides 8 and 16. Of several
            layers, each is averaged over 3 by 3 patches. From a single one, 0.3 of that
            average is taken off, so that a small defect stands out.
        bank: "coreset" is the paper's greedy choice, with r = 0, and the default for several
            layers. "sample" is a random one, where r_b is b's mean squared distance to its 32
            neighbours, so that a rare blemish in the normal images excuses little.
        bank_size: The most patches that are kept. By default 2,048 in a coreset and 4,096 in a
            sample, and twice that for images of more than 1,024 patches.
        top: How many patches make the score. Default 5.
        by_place: False sets u to 0.

    Raises:
        UnsoundError: The inputs are no images, or the model gives no feature map.

    Examples:
        ```py
        guard = sg.Guard("facebook/dinov2-small", detector="patchcore").fit("good/")
        heatmap = guard("parts/").heatmap[0]
        ```
    """

    name = "patchcore"
    needs_head = False
    layers: str | tuple[str, ...] | None = None
    bank: Literal["coreset", "sample"] | None = None
    bank_size: Count | None = None
    top: Count = 5
    by_place: bool = True

    paths: tuple[str, ...] = fitted(())
    memory: PatchBank = fitted()

    @property
    def _patches(self) -> Patches:
        named = (self.layers,) if isinstance(self.layers, str) else self.layers or ()
        return Patches(self.paths or named, named=bool(named))

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        if model.modality.few_tokens:
            raise UnsoundError("patchcore works on images. For texts, choose auto or ap-ood.")
        return (Patches.of(model, self._patches.paths, named=self._patches.named),)

    def fit(self, data: Reference) -> Self:
        self.paths = ()
        if (paths := self._patches.found_in(data.first)) is None:
            raise UnsoundError("patchcore needs the features of patches. Fit it through a Guard.")
        self.paths = paths
        key, kind = self._patches.key, self.bank or ("coreset" if paths[1:] else "sample")
        size, width = _BANKS[kind]
        size *= 1 + (data.first.dense(key)[..., 0].numel() > _MANY_PATCHES)
        self.memory = PatchBank.of(
            data, key, self.bank_size or size, width, kind == "coreset", self.by_place
        )
        return self

    def can_read(self, signals: Signals) -> bool:
        """Tells whether the signals hold its patches."""
        return self._patches.key in signals.extras

    @property
    def has_heatmap(self) -> bool:
        return True

    def heatmap(self, signals: Signals) -> Tensor:
        distances: Tensor = self.memory(signals.dense(self._patches.key))
        return distances

    def forward(self, signals: Signals) -> Tensor:
        distances = signals.dense(HEATMAP) if HEATMAP in signals.extras else self.heatmap(signals)
        distances = distances.flatten(1)
        return distances.topk(min(self.top, distances.shape[1])).values.mean(1)
