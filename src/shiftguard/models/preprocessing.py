"""From rows to model inputs. A row that cannot be judged gets an error and is left out."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from shiftguard.data import Batch, Modality
from shiftguard.data.objects import as_tensor
from shiftguard.errors import ShiftguardError, first_line, require
from shiftguard.models.inputs import Inputs
from shiftguard.parts import Part


class Preprocess(Part):
    modality: ClassVar[Modality]

    def one(self, item: Any) -> Any:
        """Reads one row, or raises a ShiftguardError that says why it cannot be judged."""
        raise NotImplementedError

    def collate(self, rows: list[Any]) -> Inputs:
        return stack(rows)


@dataclass(frozen=True)
class Prepared:
    batch: Batch
    inputs: Inputs | None  # of the rows without an error, if there are any
    errors: list[str | None]


def prepare(batch: Batch, preprocess: Preprocess | None) -> Prepared:
    errors: list[str | None] = [None] * len(batch)
    if isinstance(batch.items, Tensor | Mapping):
        inputs = as_inputs(batch.items)
    else:
        results = _read_rows(batch.items, preprocess)
        errors = [str(x) if isinstance(x, ShiftguardError) else None for x in results]
        rows = [row for row, error in zip(results, errors, strict=True) if not error]
        if not rows:
            return Prepared(batch, None, errors)
        raw = preprocess and not all(map(_is_ready, rows))
        inputs = preprocess.collate(rows) if preprocess and raw else stack(rows)
    finite = inputs.finite().cpu()
    if finite.all():
        return Prepared(batch, inputs, errors)
    errors = with_errors(errors, ~finite, "the input has a NaN or an infinite value")
    return Prepared(batch, inputs[finite] if finite.any() else None, errors)


def with_errors(errors: Sequence[str | None], failed: Tensor, reason: str) -> list[str | None]:
    """`failed` has one entry for each row that had no error so far."""
    flags = iter(failed.tolist())
    return [error or (reason if next(flags) else None) for error in errors]


def _read_rows(items: Sequence[Any], preprocess: Preprocess | None) -> list[Any]:
    def read(item: Any) -> Any:
        if _is_ready(item):
            return item
        try:
            require(preprocess, "no input")
            return preprocess.one(item) if preprocess else None
        except ShiftguardError as error:
            return error

    if all(_is_ready(item) or item is None for item in items):
        return list(map(read, items))
    require(
        preprocess,
        "This model takes only tensors, since its preprocessing is not known. Pass preprocess=: "
        "a transform from a PIL image to a tensor, or a tokenizer.",
    )
    # The model needs most of the cores when it runs on them; Pillow releases the GIL.
    workers = min(len(items), (os.cpu_count() or 1) // 2, 16)
    if workers < 2 or (preprocess and preprocess.modality == "text"):
        return list(map(read, items))
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(read, items))


def _is_ready(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray | Mapping | list)


def as_inputs(tensors: Tensor | Mapping[str, Tensor]) -> Inputs:
    return Inputs((tensors,)) if isinstance(tensors, Tensor) else Inputs(kwargs=dict(tensors))


def stack(rows: list[Any]) -> Inputs:
    def join(values: list[Any]) -> Tensor:
        if all(isinstance(value, Tensor) for value in values):
            return torch.stack(values).detach()
        return as_tensor(values)

    try:
        if isinstance(rows[0], Mapping):
            return as_inputs({name: join([row[name] for row in rows]) for name in rows[0]})
        return as_inputs(join(rows))
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise ShiftguardError(
            f"The rows of a batch do not stack ({first_line(error)}). Give them all one shape."
        ) from error


class UserFunction:
    """Marks a preprocessing that is the user's own code, and so is never saved."""

    function: Callable[[Any], Any]
