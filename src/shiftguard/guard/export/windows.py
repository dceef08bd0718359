"""Long texts inside the graph: cut into windows, as the guard's tokenizer has it."""

from dataclasses import dataclass
from typing import Any, Self

import tokenizers
import torch
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.modalities.text.tokenizer import Tokenizer


def whole_text_tokenizer(tokenizer: Tokenizer) -> Any:
    """Its `encode_batch` gives the graph's inputs."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition.decode())
    backend.no_truncation()
    backend.enable_padding(pad_id=tokenizer.pad_id)
    return backend


@dataclass(frozen=True)
class Windows:
    size: int
    before: int  # special tokens, which every window repeats
    after: int
    pad_id: int

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        special = whole_text_tokenizer(tokenizer).encode("a").special_tokens_mask
        return cls(tokenizer.window, special.index(0), special[::-1].index(0), tokenizer.pad_id)

    def cut(self, texts: Inputs) -> Inputs:
        """Every text gets as many windows as the longest needs. The spare ones are masked."""
        assert texts.mask is not None
        tokens, special = texts.mask.shape[1], self.before + self.after
        room = self.size - special
        count = torch.sym_max(1, (tokens - special + room - 1) // room)
        start = room * torch.arange(count)[:, None]  # [windows, 1]
        place = torch.arange(torch.sym_min(tokens, self.size))
        words = texts.mask.sum(1)[:, None, None] - special
        own = (words - start).clamp(0, room)  # [rows, windows, 1]
        moved = torch.where(place < self.before + own, start, words - own)
        index = (place + moved * (place >= self.before)).clamp(0, tokens - 1).flatten(1)
        mask = ((place < own + special) & (own > 0)).flatten(0, 1)

        def cut(name: str, values: Tensor) -> Tensor:
            padding = self.pad_id if name == "input_ids" else 0
            return torch.where(mask, values.gather(1, index).view_as(mask), padding)

        kwargs = {name: cut(name, x) for name, x in texts.kwargs.items()}
        return Inputs(kwargs=kwargs, windows=torch.ones_like(own).sum((1, 2)))
