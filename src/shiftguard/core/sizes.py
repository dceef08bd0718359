"""The memory that undecoded rows take."""

import sys
from typing import Any

from PIL import Image


def bytes_of(item: Any) -> int:
    if isinstance(item, Image.Image):
        return 4 * item.width * item.height
    return (
        sum(map(bytes_of, item.values()))
        if isinstance(item, dict)
        else int(getattr(item, "nbytes", sys.getsizeof(item)))
    )
