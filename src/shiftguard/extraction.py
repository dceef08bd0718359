"""One pass of the unadapted model over data, kept for fitting and evaluation."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import xxhash
from torch import Tensor

from shiftguard import progress
from shiftguard.data import Batch, Source
from shiftguard.data.labels import Labels
from shiftguard.data.prefetch import prefetch
from shiftguard.data.store import SignalStore
from shiftguard.models import Need, TappedModel
from shiftguard.models.preprocessing import Prepared, prepare, with_errors
from shiftguard.signals import Signals

NOT_FINITE = "the model's output for this input is not finite"


def default_batch_size(model: TappedModel) -> int:
    """Texts are regrouped by length inside a batch, so a larger one has less padding."""
    return 256 if model.modality == "text" else 64


def prepared_batches(model: TappedModel, source: Source, batch_size: int) -> Iterator[Prepared]:
    model.require_unchanged()
    batches = (prepare(batch, model.preprocess) for batch in source.batches(batch_size))
    if source.ready or (source.size is not None and source.size <= batch_size):
        return batches
    return prefetch(map(_pinned, batches) if model.device.type == "cuda" else batches)


def _pinned(prepared: Prepared) -> Prepared:
    return (
        prepared if prepared.inputs is None else replace(prepared, inputs=prepared.inputs.pinned())
    )


@dataclass(frozen=True)
class Extracted:
    """One batch. `signals` and `digests` cover the rows without an error."""

    batch: Batch
    errors: list[str | None]
    signals: Signals | None = None
    digests: Tensor | None = None  # equal for rows that the model cannot tell apart


def extract(prepared: Prepared, run: Callable[[Prepared], Signals]) -> Extracted:
    if prepared.inputs is None:
        return Extracted(prepared.batch, prepared.errors)
    signals = run(prepared)
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, prepared.inputs.row_bytes()), np.uint64)
    digests, finite = torch.from_numpy(hashes.view(np.int64)), signals.finite().cpu()
    if finite.all():
        return Extracted(prepared.batch, prepared.errors, signals, digests)
    errors = with_errors(prepared.errors, ~finite, NOT_FINITE)
    return Extracted(prepared.batch, errors, signals[finite], digests[finite])


def extract_with(model: TappedModel, needs: Collection[Need], prepared: Prepared) -> Extracted:
    def run(prepared: Prepared) -> Signals:
        assert prepared.inputs is not None
        model.trace(prepared.inputs)
        return model(prepared.inputs, [x for x in needs if model.head or not x.uses_logits])

    return extract(prepared, run)


@dataclass(frozen=True, kw_only=True)
class DelegatedSource(Source):
    """Data that is extracted another way, such as by several processes."""

    extract: Callable[[TappedModel, Collection[Need], int], Iterator[Extracted]]


def extracted_batches(
    model: TappedModel, source: Source, needs: Collection[Need], batch_size: int
) -> Iterator[Extracted]:
    if isinstance(source, DelegatedSource):
        return source.extract(model, needs, batch_size)
    return (extract_with(model, needs, x) for x in prepared_batches(model, source, batch_size))


@dataclass
class Extraction:
    """Gathers the usable rows of several sources, and counts the others."""

    store: SignalStore = field(default_factory=SignalStore)
    labels: Labels = field(default_factory=Labels)
    skipped: int = 0
    first_error: str | None = None
    _digests: list[int] = field(default_factory=list)
    _predictions: list[int] = field(default_factory=list)

    @property
    def digests(self) -> Tensor:
        return torch.tensor(self._digests, dtype=torch.int64)

    @property
    def predictions(self) -> Tensor:
        """All 0 for a model without a head."""
        return torch.tensor(self._predictions, dtype=torch.int64)

    def add(
        self,
        source: Source,
        batches: Iterator[Extracted],
        wants_labels: Callable[[], bool] = lambda: False,
        after_first: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Returns the positions of the new rows."""
        start = len(self.store)
        with progress.task(f"Reading {source.name}", source.size) as advance:
            for extracted in batches:
                first = len(self.store) == start
                self._append(extracted, wants_labels())
                if first and len(self.store) > start:
                    after_first()
                advance(len(extracted.batch))
        return torch.arange(start, len(self.store))

    def _append(self, extracted: Extracted, labelled: bool) -> None:
        batch, signals = extracted.batch, extracted.signals
        good = [row for row, error in enumerate(extracted.errors) if error is None]
        self.skipped += len(batch) - len(good)
        if self.first_error is None and len(good) < len(batch):
            pairs = zip(batch.sources, extracted.errors, strict=True)
            self.first_error = next(f"{source}: {error}" for source, error in pairs if error)
        if not good or signals is None or extracted.digests is None:
            return
        self.store.append(signals)
        self.labels.extend(batch if labelled else Batch(batch.items, batch.sources), good)
        # Python lists, since a small tensor for each batch would fragment the heap.
        self._digests += extracted.digests.tolist()
        self._predictions += (
            [0] * len(good) if signals.logits is None else signals.z.argmax(1).tolist()
        )


def first_occurrences(digests: Tensor) -> Tensor:
    """A mask of the rows that repeat no earlier one."""
    mask = torch.zeros(len(digests), dtype=torch.bool)
    mask[np.unique(digests.numpy(), return_index=True)[1]] = True
    return mask
