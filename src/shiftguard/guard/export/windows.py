"""Long texts inside the graph: cut into windows, as the guard's tokenizer has it."""

from typing import Any

import torch
from tokenizers import normalizers
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.modalities.text.windows import Frame


def whole_text_tokenizer(tokenizer: Tokenizer) -> tuple[Any, str]:
    """One whose `encode_batch` gives the graph's inputs, and the prefix that it cannot add."""
    backend = tokenizer.whole()
    backend.enable_padding(pad_id=tokenizer.pad_id)
    added = backend.get_added_tokens_decoder().values()
    # A normaliser runs on each piece between added tokens, so it would repeat the prefix there.
    in_one_piece = backend.encode_special_tokens and all(token.special for token in added)
    if not (tokenizer.prefix and in_one_piece):
        return backend, tokenizer.prefix
    steps = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(tokenizer.prefix), *steps])
    return backend, ""


def cut(texts: Inputs, frame: Frame, pad_id: int) -> Inputs:
    """Every text gets as many windows as the longest needs. The spare ones are masked."""
    assert texts.mask is not None
    width, repeated = texts.mask.shape[1], frame.before + frame.after
    window = torch.arange(torch.sym_max(1, (width - repeated + frame.room - 1) // frame.room))
    place = torch.arange(torch.sym_min(width, frame.size))
    index, mask = frame.places(texts.mask.sum(1)[:, None, None], window[:, None], place)
    counts = torch.ones_like(index[..., 0]).sum(1)
    index, mask = index.clamp(0, width - 1).flatten(1), mask.flatten(0, 1)

    def gathered(name: str, values: Tensor) -> Tensor:
        padding = pad_id if name == "input_ids" else 0
        return torch.where(mask, values.gather(1, index).view_as(mask), padding)

    return Inputs(
        kwargs={name: gathered(name, x) for name, x in texts.kwargs.items()}, windows=counts
    )
