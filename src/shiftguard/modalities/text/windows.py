"""A text's windows: cutting them, running those of like length together, and merging them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from shiftguard.core import Inputs, Ragged, Signals
from shiftguard.core.stats.segments import row_sums

# Where padding leaves a model's answer as it is. With "none", no place does.
Padding = Literal["right", "left", "none"]

_TOKENS = {"cpu": 2048, "gpu": 65536}
_WORTH_A_CALL = {"cpu": 96, "gpu": 8192}  # padding tokens that cost as much as one more call


@dataclass(frozen=True)
class Frame:
    """The tokens that every window of a text repeats: the special ones, and the prefix."""

    size: int  # of a full window
    before: int
    after: int
    left: bool  # the side of the padding

    @property
    def room(self) -> int:
        """For the text's own tokens."""
        return self.size - self.before - self.after

    def places(self, tokens: Any, window: Any, place: Any) -> tuple[Any, Any]:
        """Where a `place` of the n-th `window` lies in the whole encoding, and if it is no padding.

        `tokens` is the length of that encoding. The arguments broadcast. They are arrays in the
        guard and tensors in an exported graph, so that the two cut alike.
        """
        repeated, start = self.before + self.after, window * self.room
        rest = tokens - repeated - start
        own = rest.clip(0, self.room)
        if self.left:
            place = place - (place.shape[-1] - own - repeated)
        index = place + start * (place >= self.before) + (rest - own) * (place >= self.before + own)
        return index, (place >= 0) & (place < own + repeated) & (own > 0)


def by_length(inputs: Inputs, padding: Padding) -> tuple[list[Inputs], Tensor | None]:
    """Calls with little padding or none, and their order of the windows, if it is another."""
    assert inputs.mask is not None
    device = "cpu" if inputs.main.is_cpu else "gpu"
    allowed = 0 if padding == "none" else _WORTH_A_CALL[device]
    ordered, order = inputs.mask.sum(1).cpu().sort(descending=True, stable=True)
    calls, start, wasted, sizes = [], 0, 0, ordered.tolist()
    for at, length in enumerate([*sizes[1:], None], 1):
        wasted += sizes[start] - (length or 0)
        full = (at + 1 - start) * sizes[start] > _TOKENS[device]
        if length is None or full or wasted > allowed:
            kept = slice(-sizes[start], None) if padding == "left" else slice(sizes[start])
            calls.append(_trimmed(inputs.entries(order[start:at]), kept))
            start, wasted = at, 0
    return calls, None if torch.equal(order, torch.arange(len(order))) else order


def _trimmed(inputs: Inputs, kept: slice) -> Inputs:
    kwargs = {name: values[:, kept].contiguous() for name, values in inputs.kwargs.items()}
    offsets = None if inputs.offsets is None else inputs.offsets[:, kept]
    return replace(inputs, kwargs=kwargs, offsets=offsets)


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
