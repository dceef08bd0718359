"""Running a batch in the pieces that are fastest, and putting the results back together."""

from typing import Any

import torch
from torch import Tensor

from shiftguard.models.inputs import Inputs
from shiftguard.signals import Ragged, Signals

# On a CPU, small pieces stay in the cache and spare the allocator its page faults.
_CPU_PIXELS = 8 * 3 * 224 * 224
_TOKENS = {"cpu": 2048, "gpu": 65536}
_WORTH_A_CALL = {"cpu": 96, "gpu": 8192}  # padding tokens that cost as much as one more call


def split(inputs: Inputs) -> tuple[list[Inputs], Tensor | None]:
    """The pieces, and the order that they put the entries in, if it is another."""
    main = inputs.main
    if inputs.owner is not None and inputs.mask is not None:
        return _by_length(inputs, inputs.mask.sum(1).cpu(), "cpu" if main.is_cpu else "gpu")
    if main.is_cpu and inputs.are_images and main.numel() > _CPU_PIXELS:
        step = max(1, _CPU_PIXELS // main[0].numel())
        return [inputs.entries(slice(at, at + step)) for at in range(0, len(main), step)], None
    return [inputs], None


def _by_length(inputs: Inputs, lengths: Tensor, device: str) -> tuple[list[Inputs], Tensor]:
    ordered, order = lengths.sort(descending=True, stable=True)
    pieces, start, padding, sizes = [], 0, 0, ordered.tolist()
    for at, length in enumerate([*sizes[1:], None], 1):
        padding += sizes[start] - (length or 0)
        full = (at + 1 - start) * sizes[start] > _TOKENS[device]
        if length is None or full or padding > _WORTH_A_CALL[device]:
            pieces.append(inputs.entries(order[start:at], tokens=sizes[start]))
            start, padding = at, 0
    return pieces, order


def merge_windows(signals: Signals, inputs: Inputs) -> Signals:
    """One row for each text. A long text's windows count by their number of tokens."""
    if inputs.owner is None or inputs.mask is None or len(inputs.owner) == len(inputs):
        return signals
    rows, owner = len(inputs), inputs.owner.to(inputs.mask.device)
    tokens = inputs.mask.sum(1).to(signals.features.dtype)

    def total(values: Tensor) -> Tensor:
        return values.new_zeros(rows, *values.shape[1:]).index_add(0, owner, values)

    share = tokens / total(tokens)[owner]

    def merge(column: Any) -> Any:
        if isinstance(column, Ragged):
            return Ragged(column.values, total(column.lengths))
        return total(torch.einsum("n,n...->n...", share.to(column.dtype), column))

    return signals.map(merge)
