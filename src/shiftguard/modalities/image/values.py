"""Images of more than 8 bits: which values show as black and as white.

A file does not tell. 12-bit data is stored in 16 bits, and floats may have any scale. So the range
is one setting of a guard, and never depends on the image at hand.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shiftguard.errors import require

STATE_IT = "State the range with --value-range LOW,HIGH or sg.Data(..., value_range=(low, high))"
_FAINT = 1 / 8  # of a range: data that spans less would keep under 32 grey levels
_MARGIN = 0.05  # of a measured range: new images of the same kind overshoot it a little


class ValueRange(NamedTuple):
    low: float
    high: float
    origin: Literal["stated", "measured", "format 1"]

    def __str__(self) -> str:
        return f"{self.low:.10g} to {self.high:.10g}"


FORMAT_1 = ValueRange(0, 65535, "format 1")


def measure(extremes: Sequence[tuple[str, float, float]]) -> ValueRange:
    """From each image's source, least value and greatest value.

    It is 0 to 1, or the fewest bits that hold the data. Signed data, and data that would be faint
    in that range, keep their own extremes.
    """
    lows, highs = np.array([image[1:] for image in extremes], dtype=np.float64).T
    low, high = float(lows.min()), float(highs.max())
    usual = float(np.median(lows)), float(np.median(highs))
    source, least, most = extremes[np.maximum(usual[0] - lows, highs - usual[1]).argmax()]
    require(
        usual[1] - usual[0] >= _FAINT * (high - low),
        f"Most images have values from {usual[0]:g} to {usual[1]:g}, but row {source} has "
        f"{least:g} to {most:g}, beside which they would look blank. {STATE_IT}, or leave out "
        "such images.",
    )
    top = 1 if high <= 1 else 2 ** max(8, math.ceil(high).bit_length()) - 1
    if low >= 0 and (high - low >= _FAINT * top or high == low):
        return ValueRange(0, top, "measured")
    return ValueRange(low, high if high > low else 0, "measured")


def to_8_bits(values: NDArray[Any], span: ValueRange | None) -> NDArray[np.uint8]:
    """Raises a ShiftguardError for an image that the range does not suit."""
    least, most = float(values.min()), float(values.max())
    whole, found = values.dtype.kind != "f", f"the image has values from {least:g} to {most:g}"
    require(math.isfinite(least + most), "the image has a NaN or an infinite value")
    if span is None or (span == FORMAT_1 and not whole):
        # Only an image that needs all 16 bits shows how it is meant.
        require(
            whole and least >= 0 and (2**14 <= most < 2**16 or most == 0),
            f"{found}, and the guard was fitted on no such image. {STATE_IT}",
        )
        span = FORMAT_1
    low, high = span.low, span.high
    if least < low or most > high:
        require(
            span.origin != "measured" or max(low - least, most - high) <= _MARGIN * (high - low),
            f"{found}, and the guard's range is {span}. {STATE_IT}",
        )
        warnings.warn(f"Some images have values outside {span}, which are clipped.", stacklevel=1)
    shifted = values.astype(np.float64) - low
    if whole and high - low >= 255:  # as dropping the low bits does
        levels = np.floor(shifted * 256 / (high - low + 1))
    else:
        levels = np.rint(shifted * 255 / (high - low))
    return levels.clip(0, 255).astype(np.uint8)
