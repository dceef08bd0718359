"""Image files, read as a person would see them."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shiftguard.errors import ShiftguardError, first_line, require

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 100  # resizing the short side of a sliver would make it enormous

_WANTED = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
# Pillow fails on a format that it lacks, as older ones lack AVIF.
FORMATS = tuple(kind for kind in _WANTED if kind in Image.registered_extensions().values())
SUFFIXES = frozenset(
    suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS
) | {".heic", ".heif"}  # phone photos must show up as unreadable rows, not vanish as stray files


def decode(item: object, at_least: int | None = None) -> Image.Image:
    """An upright RGB image. A large JPEG may shrink to a short side of `at_least` on the way."""
    require(
        isinstance(item, str | Path | bytes | Image.Image),
        "no image" if item is None else f"expected an image, not {type(item).__name__}",
    )
    try:
        if isinstance(item, Image.Image):
            return _upright_rgb(item)
        file = io.BytesIO(item) if isinstance(item, bytes) else str(item)
        with Image.open(file, formats=FORMATS) as image:
            return _upright_rgb(image, at_least)
    except ShiftguardError:
        raise
    except UnidentifiedImageError as error:
        raise ShiftguardError(f"not an image in a known format ({', '.join(FORMATS)})") from error
    except Exception as error:  # Pillow's decoders fail in many ways on damaged files
        raise ShiftguardError(f"unreadable image: {first_line(error)}") from error


def _upright_rgb(image: Image.Image, at_least: int | None = None) -> Image.Image:
    width, height = image.size
    require(
        0 < width * height <= MAX_PIXELS,
        f"the image has {width} x {height} pixels; the limit is {MAX_PIXELS:,} in all",
    )
    require(
        max(width, height) <= MAX_ASPECT_RATIO * min(width, height),
        f"the image has {width} x {height} pixels; the limit is {MAX_ASPECT_RATIO} to 1",
    )
    require(image.mode != "F", "a floating-point image has no known range; pass it as a tensor")
    if at_least:
        image.draft(None, (at_least, at_least))
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def pixel_count(file: bytes) -> int:
    """From the header alone."""
    try:
        with Image.open(io.BytesIO(file), formats=FORMATS) as image:
            return image.width * image.height
    except Image.DecompressionBombError:
        return 2 * (Image.MAX_IMAGE_PIXELS or 0)  # or more
    except Exception:  # the guard gives this row an error that says why
        return 0


def from_base64(text: str) -> bytes:
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode(encoded.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ShiftguardError(
            "Each image must be a file's bytes in base64. Paths and URLs are never opened."
        ) from None
