"""The arguments of one call to a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

_MAIN_ARGUMENTS = ("pixel_values", "input_ids", "inputs_embeds")


@dataclass(frozen=True)
class Inputs:
    """A tokenised text takes one entry of the first axis for each window; any other row, one."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    windows: Tensor | None = None  # [rows]: how many entries each row takes
    offsets: Tensor | None = None  # [windows, tokens, 2]: each token's span of characters
    keep_output: bool = False
    # For each entry that opens a row with a prompt and its response: that row. Else None.
    exchanges: tuple[str | None, ...] | None = None
    encoder: "Inputs | None" = None  # the same rows, as a second encoder takes them
    decoded_on_device: bool = False  # so the pixels are not to be read back
    tiles: Tensor | None = None  # [rows, down, across, *an entry]: all of each image, for patches

    @property
    def main(self) -> Tensor:
        """The pixels, token ids or vectors."""
        named = [self.kwargs[name] for name in _MAIN_ARGUMENTS if name in self.kwargs]
        values = (*named, *self.args, *self.kwargs.values())
        return next(value for value in values if isinstance(value, Tensor))

    @property
    def mask(self) -> Tensor | None:
        return self.kwargs.get("attention_mask")

    @property
    def are_images(self) -> bool:
        return self.main.ndim == 4 and self.main.is_floating_point()

    def __len__(self) -> int:
        return len(self.main if self.windows is None else self.windows)

    def with_main(self, values: Tensor) -> "Inputs":
        main = self.main
        return self._map(lambda tensor: values if tensor is main else tensor)

    def __getitem__(self, rows: Tensor) -> "Inputs":
        """The rows with these indices, which ascend, or those of a mask."""
        own, encoder = replace(self, encoder=None), self.encoder
        return replace(own._rows(rows), encoder=None if encoder is None else encoder[rows])

    def _rows(self, rows: Tensor) -> "Inputs":
        if self.windows is None:
            return self.entries(rows)
        chosen = torch.zeros(len(self), dtype=torch.bool).index_put_(
            (rows.cpu(),), torch.tensor(True)
        )
        entries = self.entries(chosen.repeat_interleave(self.windows))
        return replace(entries, windows=self.windows[chosen])

    def entries(self, index: Tensor | slice, tokens: int | None = None) -> "Inputs":
        """Entries of the first axis as rows of their own, cut to their first `tokens`.

        A second encoder has other windows, so its inputs stay only where entries are rows.
        """
        size = self.main.shape[:1]

        def select(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != size:
                return tensor
            chosen = tensor[index if isinstance(index, slice) else index.to(tensor.device)]
            return chosen if tokens is None else chosen[:, :tokens]

        offsets = None if self.offsets is None else select(self.offsets)
        encoder = None
        if self.encoder is not None and self.windows is None and self.encoder.windows is None:
            encoder = self.encoder.entries(index)
        exchanges = self.exchanges and tuple(
            self.exchanges[at] for at in select(torch.arange(size[0])[:, None])[:, 0].tolist()
        )
        return replace(
            self._map(select), windows=None, offsets=offsets, encoder=encoder, exchanges=exchanges
        )

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Inputs":
        """A second encoder's inputs move too, and keep their precision."""

        def move(tensor: Tensor) -> Tensor:
            cast = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            moved = tensor.to(device, cast, non_blocking=tensor.is_cpu)
            frozen = not torch.compiler.is_compiling() and moved.is_inference()
            return moved.clone() if frozen else moved

        encoder = None if self.encoder is None else self.encoder.to(device)
        return replace(self._map(move), encoder=encoder)

    def pinned(self) -> "Inputs":
        """In memory from which a GPU can fetch it while it computes."""
        own = self._map(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)
        return replace(own, encoder=None if self.encoder is None else self.encoder.pinned())

    def finite(self) -> Tensor:
        if not self.main.is_floating_point():
            return torch.ones(len(self), dtype=torch.bool)
        wide = torch.promote_types(self.main.dtype, torch.float32)
        return self.main[..., None].sum(tuple(range(1, self.main.ndim + 1)), dtype=wide).isfinite()

    def signature(self) -> dict[str, Any]:
        """The row shape and type of each tensor, by position or keyword, without its values."""
        return {
            str(key): {"shape": list(x.shape[1:]), "dtype": str(x.dtype).removeprefix("torch.")}
            for key, x in (*enumerate(self.args), *self.kwargs.items())
            if isinstance(x, Tensor)
        }

    def digests(self) -> Tensor:
        """[rows]: equal for rows that the model cannot tell apart, whatever their padding."""
        main = self.main if self.tiles is None else self.tiles
        main = (_checksums(main) if self.decoded_on_device else main).cpu()
        rows: Any
        if self.mask is None or main.shape[:2] != self.mask.shape:
            rows = main.flatten(1).contiguous().view(torch.uint8).numpy()
        else:
            mask = self.mask.cpu().bool()
            ends = mask.sum(1).cumsum(0)
            ends = ends if self.windows is None else ends[self.windows.cumsum(0) - 1]
            tokens = main[mask].view(int(ends[-1]), -1).view(torch.uint8).numpy()
            rows = np.split(tokens, ends[:-1].tolist())
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(self))
        return torch.from_numpy(hashes.view(np.int64))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        def apply(value: Any) -> Any:
            return function(value) if isinstance(value, Tensor) else value

        kwargs = {name: apply(value) for name, value in self.kwargs.items()}
        args = tuple(map(apply, self.args))
        return replace(self, args=args, kwargs=kwargs, tiles=apply(self.tiles))


def _checksums(pixels: Tensor) -> Tensor:
    """[rows, channels, height], in whole numbers, which any device adds up alike."""
    odd = 2 * torch.arange(pixels.shape[-1], device=pixels.device) ** 2 + 1
    return (pixels.float().contiguous().view(torch.int32) * odd).sum(-1)
