"""The five OpenCV calls that the 15 corruptions make, under OpenCV's names.

The corruptions' package depends on the build of OpenCV that needs a display's libraries, and pip
cannot be told to take the other one. So on a server `import cv2` fails, and this stands in.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from torch.nn import functional as F

from shiftguard.errors import ShiftguardError

INTER_CUBIC = COLOR_RGB2GRAY = None  # the only choices that are asked for


def GaussianBlur(image: NDArray[Any], ksize: tuple[int, int], sigmaX: float) -> Any:
    return ndimage.gaussian_filter(image, sigmaX, mode="mirror", radius=ksize[0] // 2)


def filter2D(image: NDArray[Any], depth: int, kernel: NDArray[Any]) -> Any:
    return ndimage.correlate(image, kernel, mode="mirror")


def imread(path: Any) -> NDArray[np.uint8]:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))[..., ::-1].copy()


def resize(image: NDArray[np.uint8], dsize: tuple[int, int], interpolation: None) -> Any:
    channels = torch.tensor(image).permute(2, 0, 1)[None].float()
    resized = F.interpolate(channels, dsize[::-1], mode="bicubic")
    return resized[0].permute(1, 2, 0).round().clamp(0, 255).byte().numpy()


def cvtColor(image: NDArray[Any], code: None) -> Any:
    return image @ np.array([0.299, 0.587, 0.114], image.dtype)


def Canny(*_: Any) -> Any:
    """Only spatter, which is not one of the 15, goes beyond those."""
    raise ShiftguardError(
        "This corruption needs OpenCV, which does not load here. On a machine without a display, "
        "run pip install --force-reinstall --no-deps opencv-python-headless"
    )
