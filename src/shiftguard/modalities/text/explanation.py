"""Which tokens of a flagged text drove its score, or which sentence."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from torch import Tensor

from shiftguard.core import Inputs, Ragged
from shiftguard.modalities.text.rows import Conversation

SHOWN_TOKENS = 8


class Token(TypedDict):
    text: str
    start: int  # `text` is the row's text[start:end]
    end: int
    weight: float  # its share of what raised the score
    turn: NotRequired[int]  # of a conversation: the index of the message that holds it
    role: NotRequired[str]


@dataclass(frozen=True)
class WithSentence(Ragged):
    """What each token adds, if that is known, and a sentence that is named in their place."""

    spans: Tensor  # [rows, 2], in characters; empty where no sentence is named


def explained(
    contributions: Ragged, inputs: Inputs, texts: Sequence[str]
) -> list[list[Token] | None]:
    found: list[list[Token] | None] = [None] * len(texts)
    if len(contributions.values):
        found = [*top_tokens(contributions, inputs, texts)]
    spans = contributions.spans.tolist() if isinstance(contributions, WithSentence) else []
    for at, (start, end) in enumerate(spans):
        if sentence := texts[at][start:end].strip():
            start = texts[at].index(sentence, start)
            found[at] = [Token(text=sentence, start=start, end=start + len(sentence), weight=1.0)]
    for tokens, text in zip(found, texts, strict=True):
        if tokens and isinstance(text, Conversation):
            starts = text.starts
            for token in tokens:
                turn = max(0, bisect_right(starts, token["start"]) - 1)
                token.update({"turn": turn, "role": text.turns[turn].role})
    return found


def top_tokens(contributions: Ragged, inputs: Inputs, texts: Sequence[str]) -> list[list[Token]]:
    """`contributions` has one value for each real token of `inputs`, window after window."""
    assert inputs.offsets is not None and inputs.mask is not None
    lengths = contributions.lengths.tolist()
    spans = inputs.offsets[inputs.mask.bool()].cpu().split(lengths)
    return list(map(_top_of_text, contributions.values.cpu().split(lengths), spans, texts))


def as_text(tokens: Sequence[Token]) -> str:
    """The weightier tokens in reading order. Those that are neighbours in the text are joined."""
    least = max((token["weight"] for token in tokens), default=0) / 4
    text, end = "", None
    for token in sorted((x for x in tokens if x["weight"] >= least), key=lambda x: x["start"]):
        gap = 0 if end is None else token["start"] - end
        text += " … " if gap > 1 else " " * gap
        text, end = text + token["text"][max(0, -gap) :], max(end or 0, token["end"])
    return text


def _top_of_text(values: Tensor, spans: Tensor, text: str) -> list[Token]:
    weights: Counter[tuple[int, int]] = Counter()  # the bytes of one character share a span
    raising = values > 0
    for value, (start, end) in zip(values[raising].tolist(), spans[raising].tolist(), strict=True):
        if word := text[start:end].strip():  # special tokens span nothing
            start = text.index(word, start)
            weights[start, start + len(word)] += value
    total = weights.total()
    return [
        Token(text=text[start:end], start=start, end=end, weight=round(weight / total, 4))
        for (start, end), weight in weights.most_common(SHOWN_TOKENS)
    ]
