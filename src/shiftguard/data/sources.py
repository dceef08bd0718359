"""The one entry for every form of data."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from shiftguard.data import folders, pairs, tables
from shiftguard.data.batch import Batch, Source
from shiftguard.data.columns import Columns
from shiftguard.data.loaders import open_loader
from shiftguard.data.objects import as_list, open_object
from shiftguard.data.options import Data
from shiftguard.errors import ShiftguardError, first_line, require
from shiftguard.modalities import BY_NAME, Images, Modality
from shiftguard.modalities.image.decoding import is_picture_array
from shiftguard.modalities.image.values import ValueRange

_FOR_READING_AGAIN = (
    *("input_column", "pair_column", "label_column", "group_column"),
    *("encoding", "header", "skip_lines", "quotes"),
)


def open_data(
    data: Any, modality: Modality | str | None, classes: Sequence[str] | None = None
) -> Source:
    """Opens any form of data for reading in batches, as every method that takes data does.

    A table file is checked whole, and a folder listed. Nothing is decoded yet.

    Args:
        data: Whatever `Data` takes, or a `Data`.
        modality: "image", "text", None for vectors, or a model's own modality.
        classes: The model's class names, which tell (text, label) tuples from pairs of texts.

    Returns:
        A source with a `name`, a `size` (None for an iterator) and `batches(batch_size)`. A batch
        has `items` and `sources`, and where the data has them `labels`, `label_names` and `groups`.

    Raises:
        ShiftguardError: The data is missing, malformed or ambiguous, or lacks a named column.
    """
    if isinstance(data, Source):
        return data
    modality = modality if isinstance(modality, Modality) else BY_NAME[modality]()
    options = data if isinstance(data, Data) else Data(data)
    data = options.data
    require(
        isinstance(options.groups, bool) or options.group_column is None,
        "Pass either group_column or a list of groups, not both.",
    )
    columns = Columns.of(options, modality, classes or ())
    data = pairs.zipped(data, columns)
    if _is_pair(data) and not (pairs.is_conversation(data) or pairs.is_conversation(data[1])):
        own = replace(options, data=data[0], groups=options.groups is not False)
        inputs = open_data(own, modality, classes)
        source = _with(inputs, "labels", data[1])
    elif isinstance(data, Data | Source):
        outer = replace(options, data=None, labels=True, groups=True, value_range=None)
        require(outer == Data(None), "Pass the options for reading to the innermost sg.Data.")
        source = open_data(data, modality, classes)
    elif isinstance(data, str | os.PathLike):
        source = _open_path(Path(data), options, columns)
    elif isinstance(data, DataLoader):
        source = open_loader(data, columns)
    else:
        _require_rows_first(data, modality)
        source = open_object(data, columns)
    if options.value_range is not None:
        require(isinstance(modality, Images), "value_range is for image models. Leave it out.")
        low, high = map(float, options.value_range)
        source = replace(source, value_range=ValueRange(low, high, "stated"))
    if not options.labels:
        source = _with(source, "labels", None)
    if options.groups is not True:
        source = _with(source, "groups", None if options.groups is False else options.groups)
    return source.mapped(_with_group_ids)


def _is_pair(data: Any) -> bool:
    """Tells (inputs, labels) from a tuple of two texts, paths or image tensors."""
    if not (isinstance(data, tuple) and len(data) == 2) or isinstance(data[1], str | bytes):
        return False
    return isinstance(data[1], Sequence) or getattr(data[1], "ndim", 0) in (1, 2)


def _require_rows_first(data: Any, modality: Modality) -> None:
    three = isinstance(modality, Images) and getattr(data, "ndim", 0) == 3 and len(data) == 3
    require(
        not (three and is_picture_array(data[0])),
        "These may be three grey images, or one with its channels first. Pass a list of arrays, "
        "each height x width or height x width x 3.",
    )


def _open_path(path: Path, options: Data, columns: Columns) -> Source:
    path, modality = path.expanduser(), columns.modality
    hint = "" if modality.reads_files else " A bare string is a path: pass one text as [text]."
    # Unlike Path.exists, this does not raise on a text too long to be a file name.
    require(os.path.exists(path), f"There is no file or folder {str(path)[:200]!r}.{hint}")  # noqa: PTH110
    suffix = path.suffix.lower()
    try:
        if suffix in tables.SUFFIXES and not path.is_dir():
            again = {name: getattr(options, name) for name in _FOR_READING_AGAIN}
            return replace(tables.open_table(path, columns, options), options=again)
        if suffix == ".npy":
            return _in_file(open_object(_load_array(path), columns), path)
        formats = ", ".join((*tables.SUFFIXES, ".npy"))
        require(modality.reads_files, f"A text model cannot read {path}. Pass a {formats} file.")
        columns.require_no_group(str(path))
        if path.is_dir():
            return folders.open_folder(path)
        require(
            folders.looks_like_image(path),
            f"{path} is not a known kind of file. Pass an image, a folder or a {formats} file.",
        )
        return open_object([path], columns)
    except OSError as error:
        raise ShiftguardError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _in_file(source: Source, path: Path) -> Source:
    """Puts the file before each position, so that a verdict leads back to its row."""

    def named(batch: Batch) -> Batch:
        return replace(batch, sources=[f"{path}:{x}" if x.isdigit() else x for x in batch.sources])

    return replace(source.mapped(named), name=str(path))


def _load_array(path: Path) -> Any:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise ShiftguardError(
            f"{path} is not an array of numbers or texts ({first_line(error)}). Write it with "
            "numpy.save. Pickled objects are never loaded."
        ) from error


def _with(source: Source, field: str, values: Any) -> Source:
    """Replaces the source's labels or groups, by one value for each row or by none."""
    require(
        values is None or (isinstance(values, Iterable) and not isinstance(values, str | Mapping)),
        f"{field} must be a list with one value for each row, not a {type(values).__name__}.",
    )
    values = None if values is None else as_list(values)
    advice = "Give one for each input."
    require(
        values is None or source.size in (None, len(values)),
        f"There are {source.size} inputs and {len(values or ())} {field}. {advice}",
    )

    def batches(batch_size: int) -> Iterator[Batch]:
        end = 0
        for batch in source.batches(batch_size):
            start, end = end, end + len(batch)
            require(values is None or end <= len(values), f"There are too few {field}. {advice}")
            changes: dict[str, Any] = {field: values and values[start:end]}
            if field == "labels":
                changes["label_names"] = None
            yield replace(batch, **changes)
        require(end >= len(values or ()), f"There are more {field} than inputs. {advice}")

    likely = None if field == "labels" else source.likely_label
    return replace(source, batches=batches, likely_label=likely)


def _with_group_ids(batch: Batch) -> Batch:
    if batch.groups is None or all(group is None for group in batch.groups):
        return batch
    return replace(batch, groups=list(map(_group_id, batch.groups)))


def _group_id(value: Any) -> str | None:
    """7, 7.0 and "7" are one group, whichever file or library they come from."""
    import pandas

    if not isinstance(value, str):
        value = value.tolist() if hasattr(value, "tolist") else value
        if pandas.isna(value) is True:
            return None
    return re.sub(r"^(-?\d+)\.0$", r"\1", str(value).strip()) or None
