"""What the fitting data settles about all later data: a range of values, columns or a form."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import mode

from shiftguard.data.batch import Batch, Source
from shiftguard.data.columns import canonical
from shiftguard.data.spool import Spool
from shiftguard.errors import require
from shiftguard.modalities import Images, Modality
from shiftguard.modalities.image.decoding import extremes, is_deep
from shiftguard.modalities.image.values import measure
from shiftguard.modalities.text.rows import form_of, has_response
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.modalities.vectors import NamedVectors

_STEP = 64


def settle(
    modality: Modality, sources: Sequence[Source | None], reads_output: bool
) -> tuple[Modality, list[Source | None]]:
    """The modality for a fit on `sources`, and the sources to read, in order, in their place.

    A range of values that is not stated is set on that modality while they are read, and so
    is the form of texts that come from no file.
    """
    given = [source for source in sources if source]
    if all(source.settled for source in given):
        return modality, list(sources)
    if features := next((source.features for source in given if source.features), None):
        modality = NamedVectors(features)
        for source in given:
            for_source(modality, source)
    if isinstance(modality, Images):
        stated = {source.value_range for source in given} - {None}
        require(len(stated) < 2, "The fitting data has several value ranges. State one for all.")
        modality = modality.with_value_range(next(iter(stated), None))
        if not stated:
            sources = _Measuring(modality, sources).sources()
    if isinstance(modality, Tokenizer) and (modality.form or not given[0].ready):
        modality, sources = _with_form(modality, sources, reads_output)
    return modality, [source and replace(source, settled=True) for source in sources]


def _with_form(
    given: Tokenizer, sources: Sequence[Source | None], reads_output: bool
) -> tuple[Tokenizer, list[Source | None]]:
    """The form is that of most of the first rows."""
    tokenizer, (source, *others) = copy.copy(given), sources
    tokenizer.form = tokenizer.responses = None
    assert source is not None

    def batches(size: int) -> Iterator[Batch]:
        for batch in source.batches(size):
            rows = [x for x in tokenizer.texts(batch.items) or () if x]
            if rows and tokenizer.form is None:
                tokenizer.form = mode(map(form_of, rows))
                tokenizer.responses = mode(map(has_response, rows)) if reads_output else None
            yield batch

    if source.options is None:
        return tokenizer, [replace(source, batches=batches), *others]
    next((x for x in batches(_STEP) if tokenizer.form), None)  # at once, for every rank
    return tokenizer, list(sources)


def for_source(modality: Modality, source: Source) -> Modality:
    """The modality with the range that this source states, if its columns are the fitted ones."""
    if isinstance(modality, NamedVectors) and source.features and source.features[1:]:
        require(
            list(map(canonical, source.features)) == list(map(canonical, modality.features)),
            f"{source.name} has the columns {source.features[:12]}, and the fitting data has "
            f"{modality.features[:12]}. Give both the same, in the same order.",
        )
    if isinstance(modality, Images) and source.value_range not in (None, modality.value_range):
        return modality.with_value_range(source.value_range)
    return modality


class _Measuring:
    """Passes batches on until one has an image of more than 8 bits. The rest is then spooled and
    measured first, so the user's data is read once either way."""

    def __init__(self, modality: Images, sources: Sequence[Source | None]) -> None:
        self._modality, self._sources = modality, list(sources)

    def sources(self) -> list[Source | None]:
        return [
            replace(source, batches=partial(self._batches, number))
            if source and not source.ready
            else source
            for number, source in enumerate(self._sources)
        ]

    def _batches(self, number: int, size: int) -> Iterator[Batch]:
        source = self._sources[number]
        assert source is not None
        batches = source.batches(size)
        for batch in batches:
            undecided = self._modality.value_range is None and isinstance(batch.items, Sequence)
            if undecided and any(map(is_deep, batch.items)):
                yield from self._measure(number, chain([batch], batches)).batches(size)
                return
            yield batch

    def _measure(self, number: int, rest: Iterable[Batch]) -> Source:
        found: list[tuple[str, float, float]] = []

        def spooled(batches: Iterable[Batch], name: str) -> Source:
            spool = Spool(name)
            for row in (row for batch in batches for row in batch.rows()):
                if pair := extremes(row.item):
                    found.append((row.source, *pair))
                spool.extend([row])
            return spool.source()

        remainder = spooled(rest, "the data")
        for later, source in enumerate(self._sources):
            if later > number and source and not source.ready:
                self._sources[later] = spooled(source.batches(_STEP), source.name)
        if found:
            self._modality.value_range = tuple(measure(found))
        return remainder
