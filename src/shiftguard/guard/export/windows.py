"""Long texts inside the graph: cut into windows, as the guard's tokenizer has it."""

import torch
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.modalities.text.tokenizer import Tokenizer


def cut(texts: Inputs, tokenizer: Tokenizer) -> Inputs:
    """Every text gets as many windows as the longest needs. The spare ones are masked."""
    assert texts.mask is not None
    frame, width, tokens = tokenizer.frame, texts.mask.shape[1], texts.mask.sum(1)[:, None, None]
    room = frame.room
    if tokenizer.form == "pair":
        (separator, between), room = (
            tokenizer.pair_separator,
            room + frame.before - frame.longest_head,
        )
        head = ((texts.main == separator).long().cumsum(1) == 0).sum(1)[:, None, None] + between
        frame = frame.for_pairs(head, tokens)
    repeated = frame.size - room
    window = torch.arange(torch.sym_max(1, (width - repeated + room - 1) // room))
    place = torch.arange(torch.sym_min(width, frame.size))
    index, mask = frame.places(tokens, window[:, None], place)
    counts = torch.ones_like(index[..., 0]).sum(1)
    index, mask = index.clamp(0, width - 1).flatten(1), mask.flatten(0, 1)

    def gathered(name: str, values: Tensor) -> Tensor:
        padding = tokenizer.pad_id if name == "input_ids" else 0
        return torch.where(mask, values.gather(1, index).view_as(mask), padding)

    return Inputs(
        kwargs={name: gathered(name, x) for name, x in texts.kwargs.items()}, windows=counts
    )
