"""Arguments that several commands share."""

import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shiftguard.errors import ShiftguardError, first_line, require

if TYPE_CHECKING:
    from shiftguard.data import Data
    from shiftguard.guard.guard import Guard

_DATA = "an image, a folder of them, or a .csv, .tsv, .xlsx, .jsonl, .parquet, .txt or .npy file"

Model = Annotated[str, Argument(help="A hub name, a model folder, or package.module:function.")]
HeldOut = Annotated[Path, Argument(help=f"Normal data the model was not trained on: {_DATA}.")]
AnyData = Annotated[Path, Argument(help=f"The inputs: {_DATA}.")]
GuardFolder = Annotated[Path, Argument(help="A folder written by fit.")]
NewGuard = Annotated[
    Path | None, Option("--output", "-o", help="The folder to save it in. By default, its own.")
]
OwnModel = Annotated[
    str | None, Option(help="package.module:function, if the guard wraps a module of your own.")
]
Encoder = Annotated[
    str | None,
    Option(help="A second, general encoder for the detector, such as facebook/dinov2-small."),
]
OwnEncoder = Annotated[
    str | None, Option(help="package.module:function, if the guard's encoder is your own module.")
]
Train = Annotated[Path | None, Option(help="More normal data, for the probe and the detector.")]
Outliers = Annotated[Path | None, Option(help="Examples of unknown inputs, to fit with.")]
HeadPath = Annotated[str | None, Option(help="The layer that gives the logits, or 'probe'.")]
Task = Annotated[
    str | None, Option(help="The output: classification, multi-label, regression or embedding.")
]
Prefix = Annotated[str | None, Option(help="Put before every text, such as e5's 'query: '.")]
FalseAlarms = Annotated[float, Option(help="The share of normal inputs that may be flagged.")]
Certainty = Annotated[float, Option(help="The probability that this share holds.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. By default, a GPU if any.")]
BatchSize = Annotated[int | None, Option(min=1, help="Rows at a time.")]
InputColumn = Annotated[str | None, Option(help="Instead of 'text', 'messages' or 'image'.")]
PairColumn = Annotated[str | None, Option(help="Instead of 'text_pair'.")]
LabelColumn = Annotated[str | None, Option(help="Instead of 'label_name' and 'label'.")]
UseLabels = Annotated[bool, Option(help="Whether subfolders and label columns are classes.")]
GroupColumn = Annotated[
    str | None, Option(help="Instead of 'group': rows that belong together, as of one patient.")
]
UseGroups = Annotated[bool, Option(help="Whether a 'group' column is read.")]
Classes = Annotated[
    str | None,
    Option(help="The class names: separated by commas, or a text file of one name a line."),
]
Prompts = Annotated[
    list[str] | None,
    Option(
        "--prompt",
        "--prompts",
        help="For CLIP or SigLIP, such as 'a sketch of a {}.' May be repeated.",
    ),
]
Negatives = Annotated[
    str | None, Option(help="For CLIP or SigLIP: names of unknown things, given as --classes is.")
]
Encoding = Annotated[str | None, Option(help="Of text files, such as cp1252. By default, UTF-8.")]
Header = Annotated[bool, Option(help="Whether tables have one. If not, columns count from 1.")]
SkipLines = Annotated[int | None, Option(min=0, help="Lines above the table, if that is unclear.")]
ValueRange = Annotated[
    str | None,
    Option(metavar="LOW,HIGH", help="Black and white, in images of more than 8 bits."),
]
Quotes = Annotated[
    bool | None,
    Option("--quotes/--no-quotes", help="Whether quotes enclose cells, if that is unclear."),
]


def model_arguments(model: str | None) -> dict[str, Any]:
    """`package.module:function` returns a module, or a (module, preprocess) pair."""
    if model is None or not re.fullmatch(r"[\w.]+:\w+", model):
        return {"model": model}
    module, _, function = model.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        build = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise ShiftguardError(
            f"Cannot import {model}: {first_line(error)}. Run from the folder that holds it."
        ) from error
    built = build()
    pair = built if isinstance(built, tuple) else (built,)
    return dict(zip(("model", "preprocess"), pair, strict=False))


def encoder_argument(encoder: str | None) -> Any:
    """It is named as a model is."""
    source, *preprocess = model_arguments(encoder).values()
    return (source, *preprocess) if preprocess else source


@dataclass(frozen=True, kw_only=True)
class Reader:
    """The options for reading data, named as in `Data`."""

    input_column: str | None
    pair_column: str | None
    label_column: str | None
    labels: bool = True
    group_column: str | None = None
    groups: bool = True
    encoding: str | None
    header: bool
    skip_lines: int | None
    quotes: bool | None
    value_range: str | None

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Reader":
        """From a command's own."""
        return cls(**{x.name: arguments[x.name] for x in fields(cls) if x.name in arguments})

    def words(self) -> tuple[str, ...]:
        """As they are typed."""
        return typed(
            {**vars(self), **{x: None for x in ("labels", "groups", "header") if getattr(self, x)}}
        )

    def __call__(self, path: Path | None) -> "Data | None":
        from shiftguard.data import Data

        options: dict[str, Any] = dict(vars(self))
        options["value_range"] = self.value_range and _numbers(self.value_range)
        return Data(path, **options) if path else None

    def inputs(self, path: Path | None) -> "Data | None":
        """For data that needs neither the label column nor the group column."""
        return replace(self, labels=False, groups=self.groups and not self.group_column)(path)


def typed(values: dict[str, Any]) -> tuple[str, ...]:
    def word(name: str, value: Any) -> str:
        return f"--{'no-' * (not value)}{name}" if isinstance(value, bool) else f"--{name}={value}"

    return tuple(word(name.replace("_", "-"), x) for name, x in values.items() if x is not None)


def _numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise ShiftguardError(f"--value-range takes LOW,HIGH, as 0,4095, not {text!r}.") from None


def class_names(classes: str | None, flag: str = "--classes") -> list[str] | None:
    if classes is None:
        return None
    if os.path.isfile(classes):  # noqa: PTH113 (a long list is no error here)
        try:
            names = Path(classes).read_text(encoding="utf-8-sig").strip().splitlines()
        except (OSError, UnicodeError) as error:
            raise ShiftguardError(f"Cannot read {classes} as UTF-8 text: {error}") from error
    else:
        names = classes.split(",")
        require(
            len(names) > 1 or not (Path(classes).suffix or os.sep in classes),
            f"There is no file {classes}. Pass {flag} a file, or names separated by commas.",
        )
    names = [name.strip() for name in names]
    require(names and all(names), f"{flag} has an empty name. Name each class, in order.")
    return names


def open_guard(
    folder: Path, model: str | None, device: str | None, encoder: str | None = None
) -> "Guard":
    from shiftguard.guard.loading import load

    return load(folder, device=device, encoder=encoder_argument(encoder), **model_arguments(model))


@contextmanager
def changing(
    folder: Path, output: Path | None, model: str | None, device: str | None, encoder: str | None
) -> Iterator["Guard"]:
    """The guard, which is saved if the block succeeds. Two changes in one place take turns."""
    from shiftguard.cli import display
    from shiftguard.core import progress
    from shiftguard.guard import saving

    saving.require_free(output or folder)
    with saving.changing(folder) if output is None else nullcontext():
        guard = open_guard(folder, model, device, encoder)
        with progress.showing():
            yield guard
        guard.save(output or folder, stream=True)  # whatever stream it was saved with
    display.say(f"Saved the guard in {output or folder}", "bold")
    if guard.detector:
        display.facts([("Promise", guard.fitted.promise)])


def require_apart(output: Path | None, inputs: Iterable[Path | None]) -> None:
    if output is None:
        return
    require(not output.is_dir(), f"{output} is a folder. Name a file to write.")
    for path in inputs:
        same = path and path.exists() and output.exists() and path.samefile(output)
        require(not same, f"{output} is also an input. Write to another file.")
