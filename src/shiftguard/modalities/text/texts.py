"""What all preprocessing of texts shares."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from shiftguard.core import Inputs, Ragged
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities.base import Items, Modality, Shift, as_inputs
from shiftguard.modalities.text.explanation import explained
from shiftguard.modalities.text.rows import Conversation, Malformed, Pair, as_row, changed
from shiftguard.modalities.text.shifts import NAMES, TextShift

MAX_CHARACTERS = 1_000_000


class Texts(Modality):
    plural, columns, unit, shifts = "texts", ("text",), "characters", NAMES
    batch_size = 256  # texts are regrouped by length inside a batch, so more have less padding
    reads_files, continuous, few_tokens = False, False, True
    general_encoder = "sentence-transformers/all-MiniLM-L6-v2"

    def decode(self, item: Any) -> Any:
        if not isinstance(item, str):
            import pandas as pd

            require(pd.isna(item) is not True, "no text")
            raise ShiftguardError(f"expected a text, not {type(item).__name__}")
        require(not isinstance(item, Malformed), str(item))
        require(item.strip(), "the text is empty")
        if isinstance(item, Pair):
            require(item.first.strip() and item.second.strip(), "a text of the pair is empty")
        require(
            len(item) <= MAX_CHARACTERS,
            f"the text has {len(item):,} characters; the limit is {MAX_CHARACTERS:,}",
        )
        return item

    def shift(self, name: str, severity: int) -> Shift:
        return TextShift(name, severity)

    def mapped(self, item: Any, function: Any) -> Any:
        return changed(item, function) if isinstance(item, str) else super().mapped(item, function)

    def example(self) -> str:
        return "one two"

    def from_cell(self, value: Any, folder: Path) -> Any:
        return str(value) if isinstance(value, int | float) and value == value else as_row(value)

    def size(self, item: Any) -> int:
        return len(item) if isinstance(item, str) else 0

    def texts(self, items: Items) -> list[str | None] | None:
        if not isinstance(items, Sequence):
            return None
        return [x if isinstance(x, str) and not isinstance(x, Malformed) else None for x in items]

    def explain(self, contributions: Ragged, inputs: Inputs, items: Sequence[Any]) -> list[Any]:
        if inputs.offsets is None:
            return super().explain(contributions, inputs, items)
        return explained(contributions, inputs, items)


class TextFunction(Texts):
    """Takes a list of texts, and returns a tensor or the model's keyword arguments."""

    user_code = True
    function: Callable[[Any], Any]
    prefix: str = ""

    def decode(self, item: Any) -> Any:
        require(
            not isinstance(item, Pair),
            "a preprocess function takes single texts; pass the tokenizer itself for pairs",
        )
        text = super().decode(item)
        return "\n".join(x.text for x in text.turns) if isinstance(text, Conversation) else text

    def collate(self, rows: list[Any]) -> Inputs:
        return as_inputs(self.function([self.prefix + row for row in rows]))
