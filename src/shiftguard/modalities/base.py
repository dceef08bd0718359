"""What every modality is. A row that cannot be judged gets an error, and is left out."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from shiftguard.core import Inputs, Ragged
from shiftguard.errors import ShiftguardError, first_line
from shiftguard.modalities.workers import in_threads
from shiftguard.parts import Part

Items = Sequence[Any] | Tensor | Mapping[str, Tensor]
Errors = list[str | None]
OWN_SHIFTS = "Pass shifted data of your own with shifted= (--shifted)."


class Shift:
    """A change of one row, for `stress`. This one changes nothing."""

    def apply(self, item: Any, seed: int) -> Any:
        """The costly step, whose result is small enough to keep."""
        return item

    def finish(self, shifted: Any) -> Any:
        """A row that the modality takes."""
        return shifted


class Shifted(NamedTuple):
    """A changed row as the model takes it, from which a second encoder's row is to be made."""

    row: Any


class ShiftNames(NamedTuple):
    default: Sequence[str]
    every: Sequence[str]  # what "all" means
    tuning: Sequence[str] = ()


# Adds a second encoder's inputs to what a modality has made of some items.
Pairing = Callable[["Modality", Items, Inputs, Errors], tuple[Inputs | None, Errors]]


class Modality(Part):
    """A kind of input, with one model's preprocessing of it."""

    plural: ClassVar[str]  # what a request to the server calls its rows
    columns: ClassVar[tuple[str, ...]]  # of a table, that may hold them
    unit: ClassVar[str]  # of `size`
    shifts: ClassVar[ShiftNames]
    batch_size: ClassVar[int] = 64
    reads_files: ClassVar[bool] = True  # a string is a path, and a folder is data
    numeric: ClassVar[bool] = False  # a table's columns of numbers may make up a row
    decodes_in_threads: ClassVar[bool] = False
    continuous: ClassVar[bool] = True  # the model's input has a gradient
    few_tokens: ClassVar[bool] = False  # so that `fit` can afford to keep their states
    user_code: ClassVar[bool] = False  # which is never saved
    general_encoder: ClassVar[str | None] = None  # what `fit` suggests as a second one

    def decode(self, item: Any) -> Any:
        """Reads one row, or raises a ShiftguardError that says why it cannot be judged."""
        raise NotImplementedError

    def needs_decoding(self, item: Any) -> bool:
        """False for tensors that the model takes as they are."""
        return not is_ready(item)

    def for_model(self, module: nn.Module) -> Self:
        """With what only the model can tell about its input."""
        return self

    def on_device(self, device: torch.device) -> Self:
        """One that may decode on the model's device."""
        return self

    def paired(self, pairing: Pairing) -> Self:
        """A copy that prepares its rows for a second encoder too. That is no field to save."""
        other = copy.copy(self)
        vars(other)["pairing"] = pairing
        return other

    def collate(self, rows: list[Any]) -> Inputs:
        return stack(rows)

    def split(self, inputs: Inputs) -> tuple[list[Inputs], Tensor | None]:
        """The calls that run a batch fastest, and their order of its entries, if it is another."""
        return [inputs], None

    def shift(self, name: str, severity: int) -> Shift:
        raise NotImplementedError

    def mapped(self, item: Any, function: Any) -> Any:
        """A usable row, after `function` of it as the model takes it."""
        inputs = self._prepare(_unmarked([item]))[0]
        assert inputs is not None
        row = self._mapped_row(inputs, function)
        return Shifted(row) if "pairing" in vars(self) else row

    def _mapped_row(self, inputs: Inputs, function: Any) -> Any:
        shifted, named = function(inputs.main[0]), inputs.kwargs.items()
        return {name: shifted if x is inputs.main else x[0] for name, x in named} or shifted

    def example(self) -> Any:
        """A row that shows the shapes of the model's inputs, or None if any shape will do."""

    def from_cell(self, value: Any, folder: Path) -> Any:
        """The row that a cell means, in a table that lies in `folder`."""
        return value

    def from_json(self, value: Any) -> Any:
        """The row that a request means. It never opens a path or a URL."""
        return value

    def size(self, item: Any) -> int:
        """Told without decoding."""
        return 0

    def texts(self, items: Items) -> list[str | None] | None:
        """What a verdict repeats of each row."""
        return None

    def explain(self, contributions: Ragged, inputs: Inputs, items: Sequence[Any]) -> list[Any]:
        """For each row, the parts that raised its score most."""
        return [None] * len(items)

    def pixel_range(self) -> tuple[Tensor, Tensor] | None:
        """What black and white become, each [channels, 1, 1], where that is known."""
        return None

    def prepare(self, items: Items) -> tuple[Inputs | None, Errors]:
        """The inputs of the usable rows, if there are any, and each row's error."""
        inputs, errors = self._prepare(_unmarked(items))
        pairing: Pairing | None = vars(self).get("pairing")
        if inputs is None or pairing is None:
            return inputs, errors
        return pairing(self, items, inputs, errors)

    def _prepare(self, items: Items) -> tuple[Inputs | None, Errors]:
        if isinstance(items, Tensor | Mapping):
            inputs = as_inputs(items)
            errors: Errors = [None] * len(inputs)
        else:
            results = self._decode_all(items)
            errors = [str(x) if isinstance(x, ShiftguardError) else None for x in results]
            rows = [row for row, error in zip(results, errors, strict=True) if not error]
            if not rows:
                return None, errors
            inputs = stack(rows) if all(map(is_ready, rows)) else self.collate(rows)
        finite = inputs.finite().cpu()
        if finite.all():
            return inputs, errors
        errors = with_errors(errors, ~finite, "the input has a NaN or an infinite value")
        return inputs[finite] if finite.any() else None, errors

    def _decode_row(self, item: Any) -> Any:
        return self.decode(item)

    def _decode_all(self, items: Sequence[Any]) -> list[Any]:
        if self.decodes_in_threads and any(map(self.needs_decoding, items)):
            return in_threads(self._row_or_error, items)
        return list(map(self._row_or_error, items))

    def _row_or_error(self, item: Any) -> Any:
        try:
            return self._decode_row(item) if self.needs_decoding(item) else item
        except ShiftguardError as error:
            return error


def _unmarked(items: Items) -> Items:
    if isinstance(items, Tensor | Mapping):
        return items
    return [item.row if isinstance(item, Shifted) else item for item in items]


def with_errors(errors: Sequence[str | None], failed: Tensor, reason: str) -> Errors:
    """`failed` has one entry for each row that had no error so far."""
    flags = iter(failed.tolist())
    return [error or (reason if next(flags) else None) for error in errors]


def is_ready(item: Any) -> bool:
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


def as_tensor(values: Any) -> Tensor:
    """Arrays are copied, since they may be read-only, reversed or mapped from disk."""
    if isinstance(values, Tensor):
        return values.detach()
    if np.ma.is_masked(values):
        values = values.astype(float).filled(np.nan)
    array = np.array(values)
    kind = float if array.dtype == object else array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(kind, copy=False))
