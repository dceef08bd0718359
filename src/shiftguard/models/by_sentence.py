"""The features of each sentence, which is run through the model as a text of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Column, Inputs, Ragged, Signals
from shiftguard.core.signals import ENCODER
from shiftguard.core.stats.segments import row_sums
from shiftguard.modalities.text.sentences import Cut, Habits, Splitter
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models.tapped import BatchNeed, TappedModel

SENTENCES = "sentences"  # for each: its features
# For each: its start and end in characters, a digest, its number of tokens, its mark or −1, and
# whether it is a part of a longer one.
SENTENCE_FACTS = "sentence facts"


@dataclass(frozen=True)
class Sentences(BatchNeed):
    """A second encoder reads them, if there is one. A text of one sentence is not run again."""

    habits: Habits = field(default_factory=Habits)

    def gather(self, model: TappedModel, inputs: Inputs, signals: Signals) -> Mapping[str, Column]:
        reader, features = model, signals.features.detach()
        if model.encoder and ENCODER in signals.extras and _tokenises(model.encoder):
            reader, features = model.encoder, signals.dense(ENCODER)
            inputs = inputs if inputs.encoder is None else inputs.encoder
        tokenizer = reader.modality
        assert isinstance(tokenizer, Tokenizer)
        if tokenizer.form == "pair" and reader.pooling is None:  # its head judges two texts
            return {}
        splitter = tokenizer.splitter(self.habits)
        traced = torch.compiler.is_compiling()
        if inputs.main.is_floating_point():  # embeddings, in place of token ids
            return {}
        if not traced and splitter.has_single_ones(inputs):
            counts = features.new_ones(features.shape[0], dtype=torch.int64)
            facts = _facts_of_rows(splitter, inputs)
        else:
            cut = splitter.cut(inputs)
            counts, facts = cut.counts.to(features.device), _facts(splitter, cut, inputs)
            features = _features(reader, splitter, cut, inputs, features)
        facts = facts.to(counts)
        return {SENTENCES: Ragged(features, counts), SENTENCE_FACTS: Ragged(facts, counts)}


def sentence_needs(model: TappedModel, habits: Habits) -> tuple[Sentences, ...]:
    return (Sentences(habits),) if _tokenises(model) else ()


def sentence_sizes(signals: Signals) -> Tensor:
    return signals.ragged(SENTENCE_FACTS).values[:, 3]


def text_sizes(signals: Signals) -> Tensor:
    """The tokens in each row's sentences."""
    return row_sums(Ragged(sentence_sizes(signals), signals.ragged(SENTENCE_FACTS).lengths))


def _tokenises(model: TappedModel) -> bool:
    return isinstance(model.modality, Tokenizer)


def _features(
    reader: TappedModel, splitter: Splitter, cut: Cut, inputs: Inputs, of_rows: Tensor
) -> Tensor:
    again, own = (~cut.whole).nonzero()[:, 0], of_rows[cut.row.to(of_rows.device)]
    first, size = cut.first[again], cut.size[again]
    if torch.compiler.is_compiling():  # a graph cannot leave a call out, so it has spare ones
        first, size = F.pad(first, (0, 2)), F.pad(size, (0, 2), value=1)
    elif not len(again):
        return own
    with torch.no_grad():
        found = reader(splitter.as_texts(cut.ids, first, size, inputs)).features
    place = ((~cut.whole).long().cumsum(0) - 1).clamp_min(0).to(own.device)
    return torch.where(cut.whole[:, None].to(own.device), own, found[place].to(own))


def _facts_of_rows(splitter: Splitter, inputs: Inputs) -> Tensor:
    ids, frame = inputs.main, splitter.frame
    place = (torch.ones_like(ids) if inputs.mask is None else inputs.mask).cumsum(1)
    last = (place < place[:, -1:] - frame.after).sum(1, keepdim=True)
    sizes = (place[:, -1:] - frame.before - frame.after).clamp_min(1)
    return F.pad(torch.cat([sizes, splitter.marks(ids.gather(1, last))], 1), (3, 1))


def _facts(splitter: Splitter, cut: Cut, inputs: Inputs) -> Tensor:
    """A row that is one sentence has no span and no digest."""
    marks = splitter.marks(cut.ids[cut.first + cut.size - 1])
    scored = torch.stack([cut.size, marks, cut.partial.long()], 1)
    if torch.compiler.is_compiling():  # the others serve `fit` and the explanations
        return F.pad(scored, (3, 0))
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
    return torch.cat([torch.stack([starts, ends, digests], 1) * ~cut.whole[:, None], scored], 1)
