"""The ImageNet-C corruptions (Hendrycks and Dietterich, arXiv 1903.12261), generated on demand."""

import threading
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shiftguard.errors import ShiftguardError, extra, require
from shiftguard.modalities.base import OWN_SHIFTS, Modality, Shift, ShiftNames, as_tensor

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
TUNING_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
# By default, one of each family.
NAMES = ShiftNames(
    ("gaussian_noise", "defocus_blur", "fog", "contrast"), CORRUPTIONS, TUNING_CORRUPTIONS
)

_SMALLEST_SIDE = 32  # that the library takes
_TAKE_A_SEED = ("impulse_noise", "glass_blur")
_global_random_state = threading.Lock()


@dataclass(frozen=True)
class Corruption(Shift):
    """Corrupts the cropped pixels, between undoing the normalisation and doing it again."""

    modality: Modality
    name: str
    severity: int
    black: Tensor | float = 0.0
    white: Tensor | float = 1.0

    def apply(self, item: Any, seed: int) -> Any:
        return self.modality.mapped(item, lambda x: self._corrupt(x, seed))

    def finish(self, shifted: Any) -> Any:
        return self.modality.mapped(
            shifted, lambda x: self.black + x / 255 * (self.white - self.black)
        )

    def _corrupt(self, values: Tensor, seed: int) -> Tensor:
        require(
            values.ndim == 3 and len(values) in (1, 3) and values.is_floating_point(),
            f"{self.name} needs grey or RGB images as floats, channels first, and these rows have "
            f"the shape {tuple(values.shape)}. {OWN_SHIFTS}",
        )
        pixels = (255 * (values.float() - self.black) / (self.white - self.black)).round()
        require(
            pixels.min() >= -1 and pixels.max() <= 256,
            f"{self.name} needs pixels, and these tensors are normalised in an unknown way. "
            "Pass preprocess=, the transform that made them.",
        )
        image = np.ascontiguousarray(pixels.clamp(0, 255).byte().expand(3, -1, -1).permute(1, 2, 0))
        corrupted = as_tensor(corrupt(image, self.name, self.severity, seed)).permute(2, 0, 1)
        if len(values) == 1:
            return corrupted.float().mean(0, keepdim=True).round().byte()
        return corrupted.contiguous()


def corrupt(image: NDArray[np.uint8], name: str, severity: int, seed: int) -> NDArray[np.uint8]:
    """A repeatable corruption of one [height, width, 3] image."""
    library = _library()
    height, width = image.shape[:2]
    spare = [(0, max(0, _SMALLEST_SIDE - side)) for side in (height, width)]
    image = np.pad(image, [*spare, (0, 0)], "symmetric")
    options = {"seed": seed} if name in _TAKE_A_SEED else {}
    # The other corruptions draw from NumPy's global generator, which belongs to the user.
    with _global_random_state:
        state = np.random.get_state()
        np.random.seed(seed)
        try:
            return np.asarray(library.corrupt(image, severity, name, **options))[:height, :width]
        finally:
            np.random.set_state(state)


def _library() -> ModuleType:
    try:
        with extra("stress"):
            return import_module("imagecorruptions")
    except ImportError as error:  # opencv-python was installed last, and hides the other build
        raise ShiftguardError(
            f"OpenCV does not load here ({error}). "
            "Run pip install --force-reinstall --no-deps opencv-contrib-python-headless"
        ) from error
