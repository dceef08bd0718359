"""The features of each sentence, which is run through the model as a text of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Column, Inputs, Ragged, Signals
from shiftguard.core.signals import ENCODER
from shiftguard.modalities.text.sentences import Cut, Splitter
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models.tapped import BatchNeed, TappedModel

SENTENCES = "sentences"  # for each: its features
SENTENCE_MARKS = "sentence marks"  # for each: its start and end in characters, and a digest


@dataclass(frozen=True)
class Sentences(BatchNeed):
    """A second encoder reads them, if there is one. A text of one sentence is not run again."""

    def gather(self, model: TappedModel, inputs: Inputs, signals: Signals) -> Mapping[str, Column]:
        reader, features = model, signals.features.detach()
        if model.encoder and ENCODER in signals.extras and _tokenises(model.encoder):
            reader, features = model.encoder, signals.dense(ENCODER)
            inputs = inputs if inputs.encoder is None else inputs.encoder
        tokenizer = reader.modality
        assert isinstance(tokenizer, Tokenizer)
        if tokenizer.form == "pair" and reader.pooling is None:  # its head judges two texts
            return {}
        splitter, traced = tokenizer.splitter, torch.compiler.is_compiling()
        if inputs.main.is_floating_point() or (not traced and splitter.has_single_ones(inputs)):
            counts = features.new_ones(features.shape[0], dtype=torch.int64)
            marks = counts.new_zeros(features.shape[0], 3)
        else:
            cut = splitter.cut(inputs)
            counts, marks = cut.counts.to(features.device), _marks(cut, inputs).to(features.device)
            features = _features(reader, splitter, cut, features)
        return {SENTENCES: Ragged(features, counts), SENTENCE_MARKS: Ragged(marks, counts)}


def sentence_needs(model: TappedModel) -> tuple[Sentences, ...]:
    return (Sentences(),) if _tokenises(model) else ()


def _tokenises(model: TappedModel) -> bool:
    return isinstance(model.modality, Tokenizer)


def _features(reader: TappedModel, splitter: Splitter, cut: Cut, of_rows: Tensor) -> Tensor:
    assert isinstance(reader.modality, Tokenizer)
    again, own = (~cut.whole).nonzero()[:, 0], of_rows[cut.row.to(of_rows.device)]
    first, size = cut.first[again], cut.size[again]
    if torch.compiler.is_compiling():  # a graph cannot leave a call out, so it has spare ones
        first, size = F.pad(first, (0, 2)), F.pad(size, (0, 2), value=1)
    elif not len(again):
        return own
    with torch.no_grad():
        found = reader(
            splitter.as_texts(cut.ids, first, size, reader.modality.token_types)
        ).features
    place = ((~cut.whole).long().cumsum(0) - 1).clamp_min(0).to(own.device)
    return torch.where(cut.whole[:, None].to(own.device), own, found[place].to(own))


def _marks(cut: Cut, inputs: Inputs) -> Tensor:
    """A row that is one sentence has zeros."""
    if torch.compiler.is_compiling():  # they serve `fit` and the explanations
        return cut.first.new_zeros(cut.first.shape[0], 3)
    sums = F.pad((cut.ids.long() + 1).square().mul(2654435761).remainder(2**31).cumsum(0), (1, 0))
    digests, spans = sums[cut.first + cut.size] - sums[cut.first], torch.zeros_like(cut.first)
    starts = ends = spans
    if inputs.offsets is not None:
        # What a template has added spans nothing, and may stand at either end.
        offsets = inputs.offsets.to(cut.ids.device)[cut.own]
        sentence = torch.repeat_interleave(cut.size)
        places = torch.arange(len(sentence), device=spans.device)
        start, end = offsets[places + (cut.first - cut.size.cumsum(0) + cut.size)[sentence]].T
        ends = spans.scatter_reduce(0, sentence, end, "amax")
        starts = ends.scatter_reduce(0, sentence, start.where(end > start, ends[sentence]), "amin")
    return torch.stack([starts, ends, digests], 1) * ~cut.whole[:, None]
