"""Arguments that several commands share."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shiftguard.errors import ShiftguardError, first_line, require

if TYPE_CHECKING:
    from shiftguard.data import Data
    from shiftguard.guard.guard import Guard

_DATA = "an image, a folder of images, or a .csv, .tsv, .jsonl, .parquet or .txt file"

Model = Annotated[str, Argument(help="A hub name, a model folder, or package.module:function.")]
HeldOut = Annotated[Path, Argument(help=f"Normal data the model was not trained on: {_DATA}.")]
AnyData = Annotated[Path, Argument(help=f"The inputs: {_DATA}.")]
GuardFolder = Annotated[Path, Argument(help="A folder written by fit.")]
OwnModel = Annotated[
    str | None, Option(help="package.module:function, if the guard wraps a module of your own.")
]
Train = Annotated[Path | None, Option(help="More normal data, for the probe and the detector.")]
Outliers = Annotated[Path | None, Option(help="Examples of unknown inputs, to fit with.")]
HeadPath = Annotated[str | None, Option(help="The layer that gives the logits, or 'probe'.")]
FalseAlarms = Annotated[float, Option(help="The share of normal inputs that may be flagged.")]
Certainty = Annotated[float, Option(help="The probability that this share holds.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. By default, a GPU if any.")]
BatchSize = Annotated[int | None, Option(min=1, help="Rows at a time.")]
InputColumn = Annotated[str | None, Option(help="Instead of 'text' or 'image'.")]
LabelColumn = Annotated[str | None, Option(help="Instead of 'label_name' and 'label'.")]
UseLabels = Annotated[bool, Option(help="Whether subfolders and label columns are classes.")]
Encoding = Annotated[str | None, Option(help="Of text files. Detected by default.")]


def model_arguments(model: str | None) -> dict[str, Any]:
    """`package.module:function` returns a module, or a (module, preprocess) pair."""
    if model is None or not re.fullmatch(r"[\w.]+:\w+", model):
        return {"model": model}
    module, _, function = model.partition(":")
    sys.path.insert(0, os.curdir)
    try:
        build = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise ShiftguardError(
            f"Cannot import {model}: {first_line(error)}. Run from the folder that holds it."
        ) from error
    built = build()
    pair = built if isinstance(built, tuple) else (built,)
    return dict(zip(("model", "preprocess"), pair, strict=False))


def reader(
    input_column: str | None, label_column: str | None, labels: bool, encoding: str | None
) -> Callable[[Path | None], "Data | None"]:
    """Applies the options for reading data to a path, if one was given."""
    from shiftguard.data import Data

    columns = {"input_column": input_column, "label_column": label_column}
    return lambda path: Data(path, **columns, labels=labels, encoding=encoding) if path else None


def open_guard(folder: Path, model: str | None, device: str | None) -> "Guard":
    from shiftguard.guard.guard import load

    return load(folder, device=device, **model_arguments(model))


def require_apart(output: Path | None, inputs: Iterable[Path | None]) -> None:
    if output is None:
        return
    require(not output.is_dir(), f"{output} is a folder. Name a file to write.")
    for path in inputs:
        same = path and path.exists() and output.exists() and path.samefile(output)
        require(not same, f"{output} is also an input. Write to another file.")
