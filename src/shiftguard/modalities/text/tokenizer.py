"""Text preprocessing. A text longer than the model's window becomes several windows."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor

from shiftguard.core import Inputs, Ragged
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities.base import Items, Modality, Shift, as_inputs
from shiftguard.modalities.text.explanation import top_tokens
from shiftguard.modalities.text.shifts import NAMES, TextShift
from shiftguard.modalities.text.windows import by_length

MAX_CHARACTERS = 1_000_000


class Texts(Modality):
    plural, columns, unit, shifts = "texts", ("text",), "characters", NAMES
    batch_size = 256  # texts are regrouped by length inside a batch, so more have less padding
    reads_files, continuous, few_tokens = False, False, True

    def decode(self, item: Any) -> Any:
        require(item is not None and item == item, "no text")
        require(isinstance(item, str), f"expected a text, not {type(item).__name__}")
        require(item.strip(), "the text is empty")
        require(
            len(item) <= MAX_CHARACTERS,
            f"the text has {len(item):,} characters; the limit is {MAX_CHARACTERS:,}",
        )
        return item

    def split(self, inputs: Inputs) -> tuple[list[Inputs], Tensor | None]:
        return ([inputs], None) if inputs.windows is None else by_length(inputs)

    def shift(self, name: str, severity: int) -> Shift:
        return TextShift(name, severity)

    def mapped(self, item: Any, function: Any) -> Any:
        return function(item) if isinstance(item, str) else super().mapped(item, function)

    def example(self) -> str:
        return "one two"

    def from_cell(self, value: Any, folder: Path) -> Any:
        return str(value) if isinstance(value, int | float) and value == value else value

    def size(self, item: Any) -> int:
        return len(item) if isinstance(item, str) else 0

    def texts(self, items: Items) -> list[str | None] | None:
        if not isinstance(items, Sequence):
            return None
        return [item if isinstance(item, str) else None for item in items]

    def explain(self, contributions: Ragged, inputs: Inputs, items: Sequence[Any]) -> list[Any]:
        if inputs.offsets is None:
            return super().explain(contributions, inputs, items)
        return top_tokens(contributions, inputs, items)


class Tokenizer(Texts, tag="tokenizer"):
    definition: bytes  # the JSON of the tokenizers library
    window: int  # tokens, the special ones included
    pad_id: int
    token_types: bool

    @cached_property
    def _backend(self) -> Any:
        backend = tokenizers.Tokenizer.from_str(self.definition.decode())
        backend.no_padding()
        backend.enable_truncation(self.window)
        # A text that spells "[SEP]" or "</s>" is still only text.
        backend.encode_special_tokens = True
        return backend

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_backend"}

    def decode(self, item: Any) -> Any:
        text = super().decode(item)
        try:
            encoding = self._backend.encode(text)
        except (TypeError, UnicodeError) as error:
            raise ShiftguardError("the text is not valid Unicode") from error
        require(not all(encoding.special_tokens_mask), "the text has no tokens")
        return (encoding, *encoding.overflowing)

    def collate(self, rows: list[Any]) -> Inputs:
        windows = [window for row in rows for window in row]
        lengths = np.array([len(window) for window in windows])
        mask = np.arange(lengths.max()) < lengths[:, None]

        def padded(field: str, fill: int = 0) -> Tensor:
            values = np.array([value for window in windows for value in getattr(window, field)])
            table = np.full(mask.shape + values.shape[1:], fill, dtype=np.int64)
            table[mask] = values
            return torch.from_numpy(table)

        kwargs = {
            "input_ids": padded("ids", self.pad_id),
            "attention_mask": torch.from_numpy(mask.astype(np.int64)),
        }
        if self.token_types:
            kwargs["token_type_ids"] = padded("type_ids")
        counts = torch.tensor([len(row) for row in rows])
        return Inputs(kwargs=kwargs, windows=counts, offsets=padded("offsets"))


class TextFunction(Texts):
    """Takes a list of texts, and returns a tensor or the model's keyword arguments."""

    user_code = True
    function: Callable[[Any], Any]

    def collate(self, rows: list[Any]) -> Inputs:
        return as_inputs(self.function(rows))


def as_tokenizer(tokenizer: Any, config: Any, window: int | None = None) -> Tokenizer:
    """From a tokenizer of the transformers library, and its model's configuration."""
    require(
        hasattr(tokenizer, "backend_tokenizer"),
        f"{type(tokenizer).__name__} is not backed by the tokenizers library. Pass preprocess=, "
        "a function from a list of texts to the model's keyword arguments.",
    )
    positions = getattr(config, "max_position_embeddings", None)
    if positions and "roberta" in config.model_type:
        positions -= 2  # its positions start after the padding index
    # Tokenizers without a limit report an enormous one.
    limits = [x for x in (window, tokenizer.model_max_length, positions) if x and 0 < x < 1e9]
    pad_ids = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, 0)
    return Tokenizer(
        tokenizer.backend_tokenizer.to_str().encode(),
        min(limits, default=512),
        next(pad_id for pad_id in pad_ids if pad_id is not None),
        "token_type_ids" in tokenizer.model_input_names and hasattr(config, "type_vocab_size"),
    )
