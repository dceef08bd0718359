"""Which tokens of a flagged text drove its score."""

from collections.abc import Sequence
from typing import TypedDict

from torch import Tensor

from shiftguard.models import Inputs
from shiftguard.signals import Ragged

SHOWN_TOKENS = 8


class Token(TypedDict):
    text: str
    start: int  # `text` is the row's text[start:end]
    end: int
    weight: float  # its share of what raised the score


def top_tokens(contributions: Ragged, inputs: Inputs, texts: Sequence[str]) -> list[list[Token]]:
    """`contributions` has one value for each real token of `inputs`, window after window."""
    assert inputs.offsets is not None and inputs.mask is not None
    lengths = contributions.lengths.tolist()
    spans = inputs.offsets[inputs.mask.bool()].cpu().split(lengths)
    return list(map(_top_of_text, contributions.values.cpu().split(lengths), spans, texts))


def _top_of_text(values: Tensor, spans: Tensor, text: str) -> list[Token]:
    raising = values.clamp_min(0) * (spans[:, 1] > spans[:, 0])  # special tokens span nothing
    weights, tokens = (raising / raising.sum()).topk(min(SHOWN_TOKENS, len(raising)))
    return [
        Token(text=text[start:end], start=start, end=end, weight=round(weight, 4))
        for weight, (start, end) in zip(weights.tolist(), spans[tokens].tolist(), strict=True)
        if weight > 0
    ]
