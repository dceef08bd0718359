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
_WORTH_A_CALL = {"cpu": 32, "gpu": 8192}  # padding tokens that cost as much as one more call


@dataclass(frozen=True)
class Frame:
    """The tokens that every window of a text repeats: the special ones, and the prefix."""

    size: int  # of a full window
    before: Any  # a number or, for pairs, one for each row
    after: int
    left: bool  # the side of the padding

    @property
    def room(self) -> Any:
        """For the text's own tokens."""
        return self.size - self.before - self.after

    @property
    def longest_head(self) -> int:
        return max(self.before, (self.size - self.after) // 2)

    def for_pairs(self, head: Any, tokens: Any) -> "Frame":
        """Each window repeats the `head`, which is a pair's first text, up to half of its size."""
        extra = (head.clip(self.before, self.longest_head) - self.before) * (
            head < tokens - self.after
        )
        return replace(self, before=self.before + extra)

    def places(self, tokens: Any, window: Any, place: Any) -> tuple[Any, Any]:
        """Where a `place` of the n-th `window` lies in the whole encoding, and if it is no padding.

        `tokens` is the length of that encoding. The arguments broadcast. They are arrays in the
        guard and tensors in an exported graph, so that the two cut alike.
        """
        repeated, start = self.before + self.after, window * self.room
        rest = tokens - repeated - start
        own = rest.clip(0, None).clip(None, self.room)
        if self.left:
            place = place - (place.shape[-1] - own - repeated)
        index = place + start * (place >= self.before) + (rest - own) * (place >= self.before + own)
        return index, (place >= 0) & (place < own + repeated) & (own > 0)


def by_length(
    inputs: Inputs, padding: Padding, closing: list[int]
) -> tuple[list[Inputs], Tensor | None]:
    """Calls with little padding or none, and their order of the windows, if it is another.

    A text may spell a `closing` token. BART's and T5's classifiers need as many in all of a call.
    """
    assert inputs.mask is not None
    if len(inputs.mask) == 1 and inputs.mask.all():
        return [replace(inputs, windows=None)], None
    device = "cpu" if inputs.main.is_cpu else "gpu"
    allowed = 0 if padding == "none" else _WORTH_A_CALL[device]
    is_closing = torch.isin(inputs.main, inputs.main.new_tensor(closing)) * inputs.mask
    ends, sizes = is_closing.sum(1).tolist(), inputs.mask.sum(1).tolist()
    order = sorted(range(len(sizes)), key=lambda at: (ends[at], -sizes[at]))
    calls, wasted = [order[:1]], 0
    for at in order[1:]:
        call, longest = calls[-1], sizes[calls[-1][0]]
        wasted += longest - sizes[at]
        full = (len(call) + 1) * longest > _TOKENS[device]
        if full or wasted > allowed or ends[at] != ends[call[0]]:
            calls.append([])
            wasted = 0
        calls[-1].append(at)
    parts = [_trimmed(inputs.entries(torch.tensor(x)), sizes[x[0]], padding) for x in calls]
    return parts, None if order == sorted(order) else torch.tensor(order)


def _trimmed(inputs: Inputs, size: int, padding: Padding) -> Inputs:
    kept = slice(-size, None) if padding == "left" else slice(size)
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
