"""Cutting texts into sentences by their token ids alone, so that an exported graph can do it."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Inputs, Ragged
from shiftguard.modalities.text.windows import Frame

LONGEST = 64  # tokens; a longer sentence is cut into equal parts
_FEWEST_WORDS = 3  # tokens with a letter or a digit; "Thank you." has no topic

_KINDS = {
    "word": r".*[^\W_].*",
    "end": r".*([.!?…。！？؟।]['\"”’)\]]*\s*|\n\s*)",
    "closer": r"['\"”’)\]]+",
    "point": r"\.",
    "title": r" ?(mr|mrs|ms|dr|prof|st|vs|www)",
    "domain": r"com|org|net|gov|edu",
    "letter": r" ?[a-z]",
    "number": r" ?\d+",
}


@dataclass(frozen=True)
class Habits:
    """How the normal sentences are written. Those that are cut from a text are made like them."""

    longest: int = LONGEST  # more tokens are taken for several sentences that lack their marks
    part: int = LONGEST  # which are cut into parts of about that many tokens
    mark: int | None = None  # the token that ends one without a mark, or −1 to take marks off


class Cut(NamedTuple):
    """The sentences of a batch, row after row. A row without any counts as one."""

    counts: Tensor  # [rows]
    row: Tensor  # [sentences]
    first: Tensor  # [sentences]: the place of its first token in `ids`
    size: Tensor
    whole: Tensor  # [sentences]: it is all of its row
    partial: Tensor  # [sentences]: it is a part of one that was too long
    ids: Tensor  # the rows' own tokens, end to end
    own: Tensor  # [windows, tokens]: where those stand in the inputs


def token_kinds(backend: Any) -> Tensor:
    """[vocabulary + 1, kinds + 1]. The last kind is that of the markers."""
    pieces = backend.decode_batch([[at] for at in range(backend.get_vocab_size())])
    patterns = (re.compile(x, re.DOTALL | re.IGNORECASE).fullmatch for x in _KINDS.values())
    found = torch.tensor([[bool(match(x)) for x in pieces] for match in patterns])
    kinds = F.pad(found.T, (0, 1, 0, 1)).to(torch.int8)
    for at, token in backend.get_added_tokens_decoder().items():
        if token.special and at < len(pieces):
            kinds[at] = 0
            kinds[at, 0 if token.content.lower() in ("[unk]", "<unk>") else -1] = 1
    return kinds


@dataclass(frozen=True)
class Splitter:
    """A sentence ends at a mark, a line break or a marker."""

    kinds: Tensor
    frame: Frame
    opening: list[int]  # with the prefix
    closing: list[int]
    pad_id: int
    habits: Habits

    @property
    def longest(self) -> int:
        return int(min(self.habits.longest, self.frame.room))

    def marks(self, last: Tensor) -> Tensor:
        """Of sentences' last tokens, those that are marks, and −1 for the others."""
        kinds = self.kinds.to(last.device)
        return torch.where(kinds[:, 1].long()[last.clamp(0, len(kinds) - 1)] > 0, last, -1)

    def has_single_ones(self, inputs: Inputs) -> bool:
        """A quick test, which most batches of short texts pass: no row can be cut."""
        ids, frame = inputs.main, self.frame
        repeated = frame.before + frame.after
        if len(ids) > len(inputs) or ids.shape[1] > self.longest + repeated:
            return False
        mask = torch.ones_like(ids) if inputs.mask is None else inputs.mask
        place, kinds = mask.cumsum(1), self.kinds.to(ids.device)
        kinds = kinds[ids.clamp_max(len(kinds) - 1)] * (mask * (place > frame.before))[..., None]
        left = place[:, -1:] - frame.after - place  # own tokens that follow
        return not (kinds[..., 1] * (left > 0) + kinds[..., -1] * (left >= 0)).any()

    def cut(self, inputs: Inputs) -> Cut:
        main = inputs.main
        mask = torch.ones_like(main) if inputs.mask is None else inputs.mask.long()
        windows = torch.ones_like(mask[:, 0]) if inputs.windows is None else inputs.windows
        windows, place = windows.to(main.device), mask.cumsum(1)
        owner, last = Ragged(mask, windows).row, mask.sum(1, keepdim=True) - self.frame.after
        inner = (mask > 0) & (place > self.frame.before) & (place <= last)
        # A row's first place is always kept, if only as a marker, so that no row is empty.
        opening = torch.arange(mask.shape[1], device=mask.device) == 0
        own = inner | (opening & _changes(owner)[:, None])
        ids, row, inner = main[own], owner[:, None].expand_as(own)[own], inner.long()[own]
        kinds = self.kinds.to(ids.device)[ids.clamp_max(len(self.kinds) - 1)].long()
        kinds = kinds * inner[:, None]

        starts = _starts(kinds, kinds[:, -1].maximum(1 - inner)) | _changes(row)
        sentence, first, size = _runs(starts)
        step = min(self.habits.part, self.longest)
        parts = torch.where(size > self.longest, (size + step - 1) // step, 1)
        part = (_places(row) - first[sentence]) * parts[sentence] // size[sentence]
        of_token = parts[sentence]
        sentence, first, size = _runs(starts | _changes(part))
        partial = of_token[first] > 1

        row_of, zeros = row[first], torch.zeros_like(windows)
        words = torch.zeros_like(size).scatter_add(0, sentence, kinds[:, 0])
        real = words >= min(_FEWEST_WORDS, step)
        counts = zeros.scatter_add(0, row_of, real.long())
        alone = (counts[row_of] == 0) & _changes(row_of)
        tokens = zeros.scatter_add(0, row, inner)[row_of]
        first = first + (alone & (tokens > 0)).long() * (1 - inner[first])
        whole, size = alone | (size == tokens), torch.where(alone, tokens.clamp_min(1), size)
        kept = (real | alone).nonzero()[:, 0]
        row_of, first, size, whole = (x[kept] for x in (row_of, first, size, whole))
        return Cut(
            counts.clamp_min(1), row_of, first, size, whole, partial[kept] & ~whole, ids, own
        )

    def as_texts(self, ids: Tensor, first: Tensor, size: Tensor, like: Inputs) -> Inputs:
        """Runs of `ids`, each framed as the tokenizer frames a text."""
        before, after, mark = len(self.opening), len(self.closing), self.habits.mark
        marked, given = (self.marks(ids[first + size - 1]) >= 0).long(), size[:, None]
        if mark is not None:
            size = (size - marked if mark < 0 else size + 1 - marked).clamp(1, self.frame.room)
        width: Any = (size.max() + before + after).clamp_min(2).item()
        torch._check(width >= 2)
        torch._check(width <= self.frame.size)
        place, size = torch.arange(width, device=ids.device), size[:, None]
        place = place - (width - size - before - after) * self.frame.left
        own, mask = place - before, (place >= 0) & (place < size + before + after)
        frame = ids.new_tensor([*self.opening, *self.closing, self.pad_id])
        framing = torch.where(mask, torch.where(own < 0, place, place - size), before + after)
        tokens = ids[(first[:, None] + own).clamp_min(0).clamp_max(ids.shape[0] - 1)]
        tokens = tokens if mark is None else torch.where(own < given, tokens, mark)
        inside = (own >= 0) & (own < size)
        tokens = torch.where(inside, tokens, frame[framing.clamp(0, before + after)])
        kwargs = {
            "input_ids": tokens,
            "attention_mask": mask.to(ids if like.mask is None else like.mask),
        }
        if "token_type_ids" in like.kwargs:
            kwargs["token_type_ids"] = torch.zeros_like(tokens)
        # With `windows`, the guard runs those of like length together.
        windows = (
            None if torch.compiler.is_compiling() else torch.ones(len(first), dtype=torch.long)
        )
        return Inputs(kwargs=kwargs, windows=windows)


def _starts(kinds: Tensor, marker: Tensor) -> Tensor:
    """Not within "3.5", "p.m", "Dr. No", "example.com" or a run of marks."""
    _, end, closer, point, title, domain, letter, number, _ = kinds.unbind(1)
    ahead = _earlier(title) + _earlier(number) * _later(number) + _later(domain)
    ended = end * (point * (ahead + _earlier(letter) * _later(letter) * _later(_later(end))) == 0)
    ended = ended.maximum(closer * _earlier(ended))
    return (
        _earlier(ended) * (1 - end) * (1 - closer * _earlier(end)) + marker + _earlier(marker) > 0
    )


def _earlier(values: Tensor) -> Tensor:
    """For each place, the value of the one before it."""
    return F.pad(values, (1, 0))[_places(values)]


def _later(values: Tensor) -> Tensor:
    return F.pad(values, (0, 1))[_places(values) + 1]


def _places(values: Tensor) -> Tensor:
    return torch.ones_like(values).cumsum(0) - 1


def _changes(values: Tensor) -> Tensor:
    """Of numbers from 0. The first counts as a change."""
    return values + 1 != _earlier(values + 1)


def _runs(starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The run of each place, and each run's first place and size."""
    run, first = starts.long().cumsum(0) - 1, starts.nonzero()[:, 0]
    return run, first, torch.zeros_like(first).scatter_add(0, run, torch.ones_like(run))
