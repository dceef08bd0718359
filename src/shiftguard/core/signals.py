"""The one record between the model and the mathematics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from shiftguard.errors import UnsoundError

ENCODER = "encoder"  # among the extras: the features of a second encoder, as [rows, width]
HEATMAP = "heatmap"  # likewise, the detector's, so that its score need not make it again


@dataclass(frozen=True)
class Ragged:
    """A sequence of any length for each row, end to end, with no padding."""

    values: Tensor  # [total length, ...]
    lengths: Tensor  # [rows]

    @classmethod
    def from_padded(cls, values: Tensor, mask: Tensor | None = None) -> Self:
        if mask is None:
            lengths = torch.full((values.shape[0],), values.shape[1], device=values.device)
            return cls(values.flatten(0, 1), lengths)
        return cls(values[mask.bool()], mask.sum(1).long())

    @property
    def row(self) -> Tensor:
        """The row that each value belongs to."""
        if torch.compiler.is_exporting():  # the ONNX exporter lacks this form of repeat
            ends = self.lengths.new_zeros(self.values.shape[0] + 1)
            ends = ends.scatter_add(0, self.lengths.cumsum(0), torch.ones_like(self.lengths))
            return ends.cumsum(0)[:-1]
        return torch.repeat_interleave(self.lengths, output_size=self.values.shape[0])

    def padded(self) -> Tensor:
        """[rows, longest, ...], with zeros after each row's end."""
        sequences = list(self.values.split(self.lengths.tolist()))
        return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)

    def __getitem__(self, rows: Tensor | slice) -> "Ragged":
        lengths = self.lengths[rows]
        moved_by = self.lengths.cumsum(0)[rows] - lengths.cumsum(0)
        offsets = moved_by.repeat_interleave(lengths)
        return Ragged(
            self.values[offsets + torch.arange(len(offsets), device=offsets.device)], lengths
        )


Column = Tensor | Ragged


@dataclass(frozen=True)
class Signals:
    """What one pass of the model shows about each row of a batch."""

    features: Tensor  # [rows, width]: the input of the head, or an encoder's pooled output
    logits: Tensor | None = None  # [rows, classes], if the model has a head
    extras: Mapping[str, Column] = field(default_factory=dict)  # what methods asked for
    output: Any = None  # the model's own return value, kept only for `adapt`

    @property
    def z(self) -> Tensor:
        """The logits, for methods that cannot do without them."""
        if self.logits is None:
            raise UnsoundError("This needs logits, and the model has no head.")
        return self.logits

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: Tensor | slice) -> "Signals":
        return self.map(lambda column: column[rows])

    def dense(self, name: str) -> Tensor:
        column = self.extras[name]
        assert isinstance(column, Tensor)
        return column

    def ragged(self, name: str) -> Ragged:
        column = self.extras[name]
        assert isinstance(column, Ragged)
        return column

    def map(self, function: Callable[[Any], Any]) -> "Signals":
        return Signals(
            function(self.features),
            None if self.logits is None else function(self.logits),
            {name: function(column) for name, column in self.extras.items()},
        )

    def to(self, device: torch.device | str) -> "Signals":
        def move(column: Column) -> Column:
            if isinstance(column, Ragged):
                return Ragged(column.values.to(device), column.lengths.to(device))
            return column.to(device)

        return self.map(move)

    def finite(self) -> Tensor:
        """Which rows may enter a statistic. A row whose squared length overflows may not."""
        size: Tensor = torch.linalg.vector_norm(self.features.detach(), dim=1).square()
        if ENCODER in self.extras:
            size = size + torch.linalg.vector_norm(self.dense(ENCODER), dim=1).square()
        return (size if self.logits is None else size + self.logits.detach().sum(1)).isfinite()

    @staticmethod
    def concatenate(parts: Sequence["Signals"]) -> "Signals":
        def join(columns: list[Any]) -> Any:
            if isinstance(columns[0], Ragged):
                values = torch.cat([column.values for column in columns])
                return Ragged(values, torch.cat([column.lengths for column in columns]))
            return None if columns[0] is None else torch.cat(columns)

        if len(parts) == 1:
            return parts[0]
        return Signals(
            join([part.features for part in parts]),
            join([part.logits for part in parts]),
            {name: join([part.extras[name] for part in parts]) for name in parts[0].extras},
        )


def in_steps(score: Callable[[Signals], Tensor], signals: Signals, rows: int) -> Tensor:
    """Bounds the memory of a score whose intermediate results are large for each row."""
    if torch.compiler.is_compiling() or len(signals) <= max(1, rows):
        return score(signals)
    starts = range(0, len(signals), max(1, rows))
    return torch.cat([score(signals[at : at + starts.step]) for at in starts])


def spread(values: Tensor, rows: Tensor, fill: Any) -> Tensor:
    """`values` in the places of the mask `rows`, and `fill` in the others."""
    if len(values) == len(rows):
        return values
    full = values.new_full((len(rows), *values.shape[1:]), fill)
    return full.index_put_((rows.to(values.device),), values)


def widen(values: Tensor) -> Tensor:
    """Half precision becomes float32; wider types stay."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Undoes the caller's modes: state made under `inference_mode` could never be trained, and
    scores made under autocast would not match the threshold."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cuda" if torch.is_autocast_enabled("cuda") else "cpu", enabled=False),
    ):
        yield
