"""Rows as they come from a source, before any decoding."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from torch import Tensor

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
    groups: Sequence[Any] | None = None  # from `open_data`, each is a string or None

    def __len__(self) -> int:
        return len(self.sources)

    def item(self, at: int) -> Any:
        """A row of a tensor is copied, or it would keep its whole batch in memory."""
        if isinstance(self.items, Mapping):
            return {name: x[at].to("cpu", copy=True) for name, x in self.items.items()}
        item = self.items[at]
        return item.to("cpu", copy=True) if isinstance(item, Tensor) else item

    def rows(self) -> Iterator[Row]:
        columns = (self.labels, self.label_names, self.groups)
        for at, source in enumerate(self.sources):
            yield Row(self.item(at), source, *(None if x is None else x[at] for x in columns))


@dataclass(frozen=True)
class Source:
    """Data that can be read in batches of a given size."""

    name: str
    size: int | None  # unknown for iterators
    batches: Callable[[int], Iterator[Batch]]
    ready: bool = False  # already tensors, with nothing to decode
    value_range: tuple[Any, ...] | None = None  # of its images, if the user states it
    features: list[str] | None = None  # the named columns that make up its vectors
    settled: bool = False  # the model's modality is already set up for a fit on it
    likely_label: str | None = None  # a column that looks like its labels, if it has none
    options: dict[str, Any] | None = None  # of `Data`, if it is a table file that can be read again

    @property
    def label_hint(self) -> str | None:
        return self.likely_label and (
            f"No labels were read from {self.name}. If its column {self.likely_label!r} holds the "
            "classes, name it with --label-column or sg.Data(..., label_column=...)."
        )

    def rows(self) -> Iterator[Row]:
        return (row for batch in self.batches(64) for row in batch.rows())

    def mapped(self, change: Callable[[Batch], Batch]) -> Self:
        return replace(self, batches=lambda size: map(change, self.batches(size)))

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
