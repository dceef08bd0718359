"""Batches that are ready for the model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shiftguard.core import Inputs
from shiftguard.data.batch import Batch, Source
from shiftguard.data.prefetch import prefetch
from shiftguard.data.settling import for_source
from shiftguard.modalities import Modality


@dataclass(frozen=True)
class Prepared:
    batch: Batch
    inputs: Inputs | None  # of the rows without an error, if there are any
    errors: list[str | None]


def prepare(batch: Batch, modality: Modality) -> Prepared:
    return Prepared(batch, *modality.prepare(batch.items))


def prepared(source: Source, modality: Modality, batch_size: int, pin: bool) -> Iterator[Prepared]:
    """Decodes ahead of the model. With `pin`, into memory that a GPU can fetch from."""
    modality = for_source(modality, source)
    batches = (prepare(batch, modality) for batch in source.batches(batch_size))
    # Data of unknown length may be live. Reading ahead could block, or take rows and lose them.
    if source.ready or source.size is None or source.size <= batch_size:
        return batches
    if pin:
        batches = (x if x.inputs is None else replace(x, inputs=x.inputs.pinned()) for x in batches)
    return prefetch(batches)
