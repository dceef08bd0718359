"""A heatmap drawn over its image."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_WARM, _HOT = np.array([255, 200, 0]), np.array([240, 30, 0])
_FROM = 0.4  # of the way from the image's median to its peak
_OPACITY = 0.55  # at the peak, where the defect must still show


def with_heat(picture: Image.Image, heatmap: NDArray[Any]) -> Image.Image:
    """Yellow to red, where the heatmap stands out from the rest of this image."""
    stretched = Image.fromarray(heatmap.astype(np.float32)).resize(
        picture.size, Image.Resampling.BILINEAR
    )
    values = np.asarray(stretched) - np.median(heatmap)
    heat = ((values / max(values.max(), 1e-12) - _FROM) / (1 - _FROM)).clip(0, 1)[..., None]
    colours, opacity = _WARM + heat * (_HOT - _WARM), _OPACITY * np.sqrt(heat)
    blended = (1 - opacity) * np.asarray(picture) + opacity * colours
    return Image.fromarray(blended.round().astype(np.uint8))
