"""The ImageNet-C corruptions (Hendrycks and Dietterich, arXiv 1903.12261), generated on demand."""

import sys
import threading
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from shiftguard.errors import extra
from shiftguard.evaluation import headless

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
TUNING_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")

_SMALLEST_SIDE = 32  # that the library takes
_TAKE_A_SEED = ("impulse_noise", "glass_blur")
_global_random_state = threading.Lock()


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


@cache
def _library() -> ModuleType:
    try:
        import_module("cv2")
    except ImportError:
        sys.modules["cv2"] = headless
    try:
        with extra("stress"):
            return import_module("imagecorruptions")
    finally:
        if sys.modules["cv2"] is headless:  # nobody else may take it for OpenCV
            del sys.modules["cv2"]
