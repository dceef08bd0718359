"""Rows as they come from a source, before any decoding."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

Modality = Literal["image", "text"] | None  # None: the model takes tensors only
_BATCH_CHARACTERS = 500_000  # token states take kilobytes a token, so long texts end a batch early


class Row(NamedTuple):
    item: Any  # a text, path, bytes, image or tensor
    source: str  # where it came from
    label: Any = None  # an index or a name
    label_name: Any = None
    group: Any = None


@dataclass(frozen=True)
class Batch:
    items: Sequence[Any] | Tensor | Mapping[str, Tensor]
    sources: Sequence[str]
    labels: Sequence[Any] | None = None
    label_names: Sequence[Any] | None = None
    groups: Sequence[Any] | None = None

    def __len__(self) -> int:
        return len(self.sources)


@dataclass(frozen=True)
class Source:
    """Data that can be read in batches of a given size."""

    name: str
    size: int | None  # unknown for iterators
    batches: Callable[[int], Iterator[Batch]]
    ready: bool = False  # already tensors, with nothing to decode

    @staticmethod
    def of_rows(name: str, size: int | None, rows: Callable[[], Iterable[Row]]) -> "Source":
        def batches(batch_size: int) -> Iterator[Batch]:
            some, characters = [], 0
            for row in rows():
                some.append(row)
                characters += len(row.item) if isinstance(row.item, str) else 0
                if len(some) == batch_size or characters > _BATCH_CHARACTERS:
                    yield Batch(*zip(*some, strict=True))
                    some, characters = [], 0
            if some:
                yield Batch(*zip(*some, strict=True))

        return Source(name, size, batches)
