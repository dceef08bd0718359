"""Long texts inside the graph: cut into windows, as the guard's tokenizer has it."""

import torch
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.modalities.text.windows import Frame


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
