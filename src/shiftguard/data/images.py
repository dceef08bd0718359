"""Image files and folders, read as a person would see them."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shiftguard.data.batch import Row, Source
from shiftguard.errors import ShiftguardError, first_line, require

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 100  # resizing the short side of a sliver would make it enormous

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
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


def open_folder(folder: Path) -> Source:
    """Every image below `folder`, in name order. A first-level subfolder names a class."""
    size = sum(1 for _ in _files(folder, frozenset()))
    require(size, f"There are no images in {folder}. Check the path, or name a table file.")

    def rows() -> Iterator[Row]:
        for path in _files(folder, frozenset()):
            first, *below = path.relative_to(folder).parts
            # Undecodable bytes in a file name could not be written to any output.
            source = os.fsencode(path).decode(errors="backslashreplace")
            yield Row(path, source, label=first if below else None)

    return Source.of_rows(str(folder), size, rows)


def _files(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = folder / entry.name
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from _files(path, ancestors | {real})
        elif path.suffix.lower() in SUFFIXES:
            yield path
