"""Folders of images."""

import os
from collections.abc import Iterator
from pathlib import Path

from shiftguard.data.batch import Row, Source
from shiftguard.errors import require
from shiftguard.modalities.image.decoding import SUFFIXES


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
