"""Folders of images."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from shiftguard.data.batch import Row, Source
from shiftguard.errors import require
from shiftguard.modalities.image.decoding import is_image

# An image that cannot be read must show up as an error row, and not vanish as a stray file.
_IMAGES = re.compile(
    r"\.(jpe?g?|jfif|mpo|a?png|webp|avifs?|bmp|gif|tiff?|p[bgnpf]m|jp[2cfx]|j2[ck]|hei[cf]|jxl|svg"
    r"|psd|tga|pcx|ico|exr|hdr|dcm|dicom|nii|fits|dng|cr[23]|nef|arw|orf|raf|rw2)"
)
_NOTES = re.compile(r"\.(txt|md|[ct]sv|(nd)?jsonl?|xml|ya?ml|html?|xlsx|parquet|db|ini|log|xmp|py)")
_SPLIT = re.compile(
    r"(\w+[ _-])?(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?|(held|hold)[ _-]?out"
    r"|calib(ration)?)([ _-]?(set|data|images|split|\d+))?",
    re.IGNORECASE,
)


def looks_like_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    if _IMAGES.fullmatch(suffix):
        return True
    return not _NOTES.fullmatch(suffix) and path.is_file() and is_image(path)


def open_folder(folder: Path) -> Source:
    """Every image below `folder`, in name order. A first-level subfolder names a class."""
    size, others, first_other = 0, 0, folder
    parents: set[tuple[str, ...]] = set()
    for path in _files(folder):
        if looks_like_image(path):
            size += 1
            parents.add(path.relative_to(folder).parts[:-1][:4])
        elif not _NOTES.fullmatch(path.suffix.lower()):
            others, first_other = others + 1, first_other if others else path
    require(size, f"There are no images in {folder}. Check the path, or name a table file.")
    if others:
        message = f"Skipped {others} files that are not images. The first is {_name(first_other)}."
        warnings.warn(message, stacklevel=2)
    level = _class_level(parents, folder)

    def rows() -> Iterator[Row]:
        for path in filter(looks_like_image, _files(folder)):
            below = path.relative_to(folder).parts[level:-1]
            yield Row(path, _name(path), label=below[0] if below else None)

    return Source.of_rows(str(folder), size, rows)


def _name(path: Path) -> str:
    """Undecodable bytes in a file name could not be written to any output."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _class_level(parents: set[tuple[str, ...]], folder: Path) -> int:
    """The top level, unless that holds splits such as `train` and `val`, or one folder of them."""
    for level in range(3):
        names = sorted({parts[level] for parts in parents if len(parts) > level})
        splits = [name for name in names if _SPLIT.fullmatch(name)]
        nested = any(len(parts) > level + 1 for parts in parents)
        if len(splits) > 1 and 2 * len(splits) >= len(names):
            warnings.warn(
                f"{folder} holds the splits {', '.join(splits)}, and all are read. Name one of "
                "them: held-out data must not be what the model was trained on.",
                stacklevel=3,
            )
            return level + 1
        if len(names) != 1:
            break
        if splits and nested:
            return level + 1
    return 0


def _files(root: Path) -> Iterator[Path]:
    """Each folder is entered once, and under its own name rather than a link's."""
    real_root, seen = root.resolve(), set()

    def is_reached_anyway(real: Path) -> bool:
        inside = real.is_relative_to(real_root)
        return inside and not any(map(_is_hidden, real.relative_to(real_root).parts))

    def walk(folder: Path) -> Iterator[Path]:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path = folder / entry.name
            if _is_hidden(entry.name):
                continue
            if not entry.is_dir():
                yield path
                continue
            real = path.resolve()
            detour = entry.is_symlink() and (is_reached_anyway(real) or real in real_root.parents)
            if not detour and real not in seen:
                seen.add(real)
                yield from walk(path)

    return walk(root)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
