"""Image files, read as a person would see them."""

import base64
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT, TiffImageFile
from torch import Tensor

from shiftguard.errors import ShiftguardError, first_line, require
from shiftguard.modalities.image.values import ValueRange, to_8_bits

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 100  # resizing the short side of a sliver would make it enormous

_WANTED = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
# Pillow fails on a format that it lacks, as older ones lack AVIF.
FORMATS = tuple(kind for kind in _WANTED if kind in Image.registered_extensions().values())

_NEW_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF tag, and its bits
_SEVERAL = "the file has several pages or frames; save each as an image of its own"
_DEEP_COLOUR = re.compile("RGB[AX]?;16[BLN]")


def decode(
    item: object, at_least: int | None = None, value_range: ValueRange | None = None
) -> Image.Image:
    """An upright RGB image. A large JPEG may shrink to a short side of `at_least` on the way."""
    with _naming_failures():
        image = _read(item, at_least)
        if isinstance(image, np.ndarray):
            image = _from_array(image, value_range)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def is_picture_array(item: object) -> bool:
    """Whole numbers as [height, width] or [height, width, channels], as image libraries give."""
    if not isinstance(item, np.ndarray | Tensor) or item.ndim not in (2, 3):
        return False
    channels_last = item.shape[-1] in (1, 3, 4) and item.shape[0] not in (1, 3)
    whole = item.dtype.kind in "iu" if isinstance(item, np.ndarray) else "int" in str(item.dtype)
    return whole and (item.ndim == 2 or channels_last)


def is_deep(item: Any) -> bool:
    """Whether it is an image of more than 8 bits, from its header alone."""
    if is_picture_array(item):
        return not str(item.dtype).endswith("uint8")
    if isinstance(item, Image.Image):
        return _is_deep_grey(item)
    if isinstance(item, str | Path | bytes):
        with suppress(Exception), _open(item) as image:  # decoding will say what is wrong
            return _is_deep_grey(image) or _is_deep_colour(image)
    return False


def extremes(item: object) -> tuple[float, float] | None:
    """The least and greatest value of a usable image of more than 8 bits."""
    with suppress(ShiftguardError), _naming_failures():
        if is_deep(item) and isinstance(values := _read(item, None), np.ndarray):
            colours = np.atleast_3d(values)[..., :3]
            if np.isfinite(colours).all():
                return float(colours.min()), float(colours.max())
    return None


def upright_size(item: object) -> tuple[int, int] | None:
    """The width and height of a usable image, whatever its range of values."""
    with suppress(ShiftguardError), _naming_failures():
        image = _read(item, 256)
        return (image.shape[1], image.shape[0]) if isinstance(image, np.ndarray) else image.size
    return None


def is_image(path: Path) -> bool:
    """By its content, whatever its name."""
    try:
        _open(path).close()
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)
    return True


def _open(file: str | Path | bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS)
    except UnidentifiedImageError as error:
        if not _start(file).startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
            raise ShiftguardError(
                f"not an image in a known format ({', '.join(FORMATS)})"
            ) from error
        raise ShiftguardError(
            "the TIFF is damaged, or has 64 bits, floating-point colour or bands that are not "
            "marked as colours; save it as grey or RGB of 8 or 16 bits, or pass tensors"
        ) from error


def _start(file: str | Path | bytes) -> bytes:
    with io.BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb") as stream:
        return stream.read(2**16)


@contextmanager
def _naming_failures() -> Iterator[None]:
    try:
        yield
    except ShiftguardError:
        raise
    except Exception as error:  # Pillow's decoders fail in many ways on damaged files
        raise ShiftguardError(f"unreadable image: {first_line(error)}") from error


def _read(item: Any, at_least: int | None) -> Image.Image | NDArray[Any]:
    """Upright, and as an array where it has more than 8 bits."""
    if is_picture_array(item):
        require_size(item.shape[1], item.shape[0])
        return np.asarray(item.cpu() if isinstance(item, Tensor) else item)
    if isinstance(item, Image.Image):
        require(item.tell() or len(_pages(item)) == 1, _SEVERAL)
        return _upright(item, None)
    require(
        isinstance(item, str | Path | bytes),
        "no image" if item is None else f"expected an image, not {type(item).__name__}",
    )
    with _open(item) as image:
        page, *others = _pages(image)
        require(not others, _SEVERAL)
        image.seek(page)
        deep, cut = _is_deep_colour(image), _is_cut_to_8_bits(image, item)
        upright = _upright(image, at_least)
    require(
        not (cut and np.asarray(upright)[..., :3].max() < 64),
        f"the {image.format} file declares 16-bit colour and uses under a quarter of it, so it "
        "would look black; save it as PNG or TIFF",
    )
    if not deep:
        return upright
    return np.asarray(upright).astype(np.uint16) << 8 | _low_bytes(item, page)


def _pages(image: Image.Image) -> list[int]:
    """The numbers of its first two real pages. A phone's depth map or a thumbnail is none."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return [0]
    if not isinstance(image, TiffImageFile):
        return [0, 1]
    pages: list[int] = []
    for number in range(image.n_frames):
        image.seek(number)
        if not image.tag_v2.get(_NEW_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
            pages.append(number)
        if len(pages) == 2:
            break
    image.seek(0)
    return pages or [0]


def require_size(width: int, height: int) -> None:
    require(
        0 < width * height <= MAX_PIXELS,
        f"the image has {width} x {height} pixels; the limit is {MAX_PIXELS:,} in all",
    )
    require(
        max(width, height) <= MAX_ASPECT_RATIO * min(width, height),
        f"the image has {width} x {height} pixels; the limit is {MAX_ASPECT_RATIO} to 1",
    )


def _upright(image: Image.Image, at_least: int | None) -> Image.Image | NDArray[Any]:
    require_size(*image.size)
    if at_least:
        image.draft(None, (at_least, at_least))
    tags = getattr(image, "tag_v2", {})
    require(
        tags.get(PLANAR_CONFIGURATION) != 2 or tags.get(BITSPERSAMPLE, ())[1:2] != (16,),
        "the TIFF keeps 16-bit colours in separate planes; save it interleaved, or as PNG",
    )
    upright = ImageOps.exif_transpose(image)
    if not _is_deep_grey(image):
        return upright
    # Pillow loses the sign of a TIFF's 8 bits, and gives one to its unsigned 32 bits.
    values = np.asarray(upright)
    if image.mode == "L":
        return values.view(np.int8)
    return (
        values.view(np.uint32) if tags and image.mode == "I" and not _is_signed(image) else values
    )


def _is_signed(image: Image.Image) -> bool:
    return 2 in getattr(image, "tag_v2", {}).get(SAMPLEFORMAT, ())


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or (image.mode == "L" and _is_signed(image))


def _is_deep_colour(image: Any) -> bool:
    return bool(image.tile) and all(_DEEP_COLOUR.fullmatch(_raw_mode(x)) for x in image.tile)


def _is_cut_to_8_bits(image: Any, file: str | Path | bytes) -> bool:
    """16-bit colour of which Pillow gives only the top, where 12-bit data is nearly black."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "JPEG2000":  # its SIZ marker has the depth, less one
        return _start(file).partition(b"\xff\x4f\xff\x51")[2][38:39] == b"\x0f"
    return bool(image.format == "PPM" and image.tile[0].args[-1] == 65535)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _low_bytes(file: str | Path | bytes, page: int) -> NDArray[np.uint8]:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""

    def swapped(tile: Any) -> Any:
        mode = _raw_mode(tile)
        mode = mode[:-1] + ("L" if mode.endswith("B") else "B")
        return tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))

    image: Any
    with _open(file) as image:
        image.seek(page)
        image.tile = list(map(swapped, image.tile))
        return np.asarray(ImageOps.exif_transpose(image))


def _from_array(values: NDArray[Any], value_range: ValueRange | None) -> Image.Image:
    values = np.atleast_3d(values)
    if values.dtype != np.uint8:
        colours, alpha = values[..., :3], values[..., 3:]
        # Opaque is the greatest value either of the data's bits or of the file's.
        opaque = max(value_range.high if value_range else 65535, alpha.max(initial=1))
        alpha = (alpha.clip(0) / opaque * 255).round().astype(np.uint8)
        values = np.dstack([to_8_bits(colours, value_range), alpha])
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def pixel_count(file: bytes) -> int:
    """From the header alone."""
    try:
        with _open(file) as image:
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
