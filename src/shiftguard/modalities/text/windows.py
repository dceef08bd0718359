"""Running windows of like length together, and merging those of a long text into one row."""

from typing import Any

import torch
from torch import Tensor

from shiftguard.core import Inputs, Ragged, Signals
from shiftguard.core.stats.segments import row_sums

_TOKENS = {"cpu": 2048, "gpu": 65536}
_WORTH_A_CALL = {"cpu": 96, "gpu": 8192}  # padding tokens that cost as much as one more call


def by_length(inputs: Inputs) -> tuple[list[Inputs], Tensor]:
    assert inputs.mask is not None
    device = "cpu" if inputs.main.is_cpu else "gpu"
    ordered, order = inputs.mask.sum(1).cpu().sort(descending=True, stable=True)
    calls, start, padding, sizes = [], 0, 0, ordered.tolist()
    for at, length in enumerate([*sizes[1:], None], 1):
        padding += sizes[start] - (length or 0)
        full = (at + 1 - start) * sizes[start] > _TOKENS[device]
        if length is None or full or padding > _WORTH_A_CALL[device]:
            calls.append(inputs.entries(order[start:at], tokens=sizes[start]))
            start, padding = at, 0
    return calls, order


def merge_windows(signals: Signals, inputs: Inputs) -> Signals:
    """One row for each text. A long text's windows count by their number of tokens."""
    if inputs.windows is None or inputs.mask is None:
        return signals
    if not torch.compiler.is_compiling() and len(inputs) == len(signals):
        return signals
    windows = inputs.windows.to(inputs.mask.device)
    tokens = Ragged(inputs.mask.sum(1), windows)
    share = tokens.values / row_sums(tokens)[tokens.row]

    def merge(column: Any) -> Any:
        if isinstance(column, Ragged):
            return Ragged(column.values, row_sums(Ragged(column.lengths, windows)))
        weight = share.view(-1, *[1] * (column.ndim - 1)).to(column.dtype)
        # An exported graph has spare windows without a token, which may give NaN.
        return row_sums(Ragged(torch.where(weight == 0, 0, column * weight), windows))

    return signals.map(merge)
