"""The one entry for every form of data."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from shiftguard.data import folders, tables
from shiftguard.data.batch import Batch, Source
from shiftguard.data.columns import Columns
from shiftguard.data.objects import as_list, open_object
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities import BY_NAME, Modality
from shiftguard.modalities.image.decoding import SUFFIXES


@dataclass(frozen=True)
class Data:
    """Any data, with options for reading it."""

    data: Any
    _: KW_ONLY
    input_column: str | None = None  # instead of `text` or `image`
    label_column: str | None = None  # instead of `label_name` and `label`
    labels: bool = True  # False where subfolders or a `label` column are not classes
    encoding: str | None = None  # of a text file; detected by default


def open_data(data: Any, modality: Modality | str | None) -> Source:
    if isinstance(data, Source):
        return data
    modality = modality if isinstance(modality, Modality) else BY_NAME[modality]()
    options = data if isinstance(data, Data) else Data(data)
    data = options.data
    if _is_pair(data):
        source = _with_labels(open_data(replace(options, data=data[0]), modality), data[1])
    elif isinstance(data, str | os.PathLike):
        source = _open_path(Path(data), options, modality)
    else:
        source = open_object(data, Columns(modality, options.input_column, options.label_column))
    return source if options.labels else _with_labels(source, None)


def _is_pair(data: Any) -> bool:
    """Tells (inputs, labels) from a tuple of two texts, paths or image tensors."""
    if not (isinstance(data, tuple) and len(data) == 2) or isinstance(data[1], str | bytes):
        return False
    return isinstance(data[1], Sequence) or getattr(data[1], "ndim", 0) in (1, 2)


def _open_path(path: Path, options: Data, modality: Modality) -> Source:
    path = path.expanduser()
    hint = "" if modality.reads_files else " A bare string is a path: pass one text as [text]."
    # Unlike Path.exists, this does not raise on a text too long to be a file name.
    require(os.path.exists(path), f"There is no file or folder {str(path)[:200]!r}.{hint}")  # noqa: PTH110
    suffix = path.suffix.lower()
    columns = Columns(modality, options.input_column, options.label_column)
    try:
        if suffix in tables.SUFFIXES and not path.is_dir():
            return tables.open_table(path, columns, options.encoding)
        formats = ", ".join(tables.SUFFIXES)
        require(modality.reads_files, f"A text model cannot read {path}. Pass a {formats} file.")
        if path.is_dir():
            return folders.open_folder(path)
        require(
            suffix in SUFFIXES,
            f"{path} is not a known kind of file. Pass an image, a folder or a {formats} file.",
        )
        return open_object([path], columns)
    except OSError as error:
        raise ShiftguardError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _with_labels(source: Source, labels: Any) -> Source:
    labels = None if labels is None else as_list(labels)
    require(
        labels is None or source.size in (None, len(labels)),
        f"There are {source.size} inputs and {len(labels or ())} labels. Give one label an input.",
    )

    def batches(batch_size: int) -> Iterator[Batch]:
        start = 0
        for batch in source.batches(batch_size):
            some = None if labels is None else labels[start : start + len(batch)]
            require(some is None or len(some) == len(batch), "There are more inputs than labels.")
            yield replace(batch, labels=some, label_names=None)
            start += len(batch)

    return replace(source, batches=batches)
