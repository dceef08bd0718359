"""Text preprocessing. A text longer than the model's window becomes several windows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities.base import is_ready
from shiftguard.modalities.text.chat import Chat
from shiftguard.modalities.text.rows import Conversation, Form, Pair, Turn, form_of, has_response
from shiftguard.modalities.text.sentences import Habits, Splitter, token_kinds
from shiftguard.modalities.text.texts import Texts
from shiftguard.modalities.text.windows import Frame, Padding, by_length

_FORMS = {"text": "single texts", "pair": "pairs", "messages": "conversations"}


class Tokenizer(Texts, tag="tokenizer"):
    definition: bytes  # the JSON of the tokenizers library
    window: int  # tokens, the special ones and the prefix included
    pad_id: int
    token_types: bool
    prefix: str = ""
    padding: Padding = "right"
    split_special_tokens: bool = True  # a text that spells "[SEP]" is only text, as in format 1
    chat_template: str | None = None
    named_tokens: dict[str, str] | None = None  # such as bos_token, which a template may write
    scores_pairs: bool = False  # the model gives one number, as a reranker does
    # Set by `fit`, since the threshold holds only for rows like its own.
    form: Form | None = "text"
    responses: bool | None = None  # whether rows bring one, if the detector reads the output side

    def whole(self, padded: bool = False) -> Any:
        """A tokenizer of the tokenizers library that does not cut. A graph takes it `padded`."""
        backend = tokenizers.Tokenizer.from_str(self.definition.decode())
        backend.enable_padding(pad_id=self.pad_id) if padded else backend.no_padding()
        backend.no_truncation()
        if getattr(backend.model, "dropout", None):  # BPE's, which is for training
            backend.model.dropout = None
        backend.encode_special_tokens = self.split_special_tokens
        return backend

    def exported(self) -> Any:
        """The tokenizer that gives a graph its rows. Markers in a pair stay text."""
        if self.form not in ("pair", "messages"):
            return self.whole(padded=True)
        markers = self.chat.markers
        own = markers.literal if self.form == "pair" else markers.marked
        backend = tokenizers.Tokenizer.from_str(own.to_str())
        backend.enable_padding(pad_id=self.pad_id)
        backend.encode_special_tokens = own.encode_special_tokens
        return backend

    @cached_property
    def backend(self) -> Any:
        return self.whole()

    @property
    def frame(self) -> Frame:
        return Frame(self.window, *self._repeated, self.padding == "left")

    @cached_property
    def _repeated(self) -> tuple[int, int]:
        words = f"a {self.backend.decode(range(min(300, self.backend.get_vocab_size())))}"
        special = self.backend.encode(words).special_tokens_mask
        # A space at the prefix's end becomes part of the text's first token.
        prefix = self.backend.encode(self.prefix.rstrip(" "), add_special_tokens=False)
        before, after = special.index(0) + len(prefix), special[::-1].index(0)
        require(
            before + after < self.window,
            f"The prefix and the special tokens fill the model's window of {self.window} tokens. "
            "Pass a shorter prefix.",
        )
        return before, after

    @cached_property
    def _closing(self) -> list[int]:
        """The special tokens at the end of every window."""
        ids: list[int] = self.backend.encode("").ids
        return ids[len(ids) - self.frame.after :]

    @cached_property
    def chat(self) -> Chat:
        return Chat(
            self.definition.decode(), self.chat_template, self.named_tokens or {}, self.prefix
        )

    @cached_property
    def _kinds(self) -> Tensor:
        with torch.inference_mode(False):
            return token_kinds(self.backend)

    @cached_property
    def _opening(self) -> list[int]:
        ids: list[int] = self.backend.encode(self.prefix.rstrip(" ")).ids
        return ids[: self.frame.before]

    def splitter(self, habits: Habits) -> Splitter:
        return Splitter(self._kinds, self.frame, self._opening, self._closing, self.pad_id, habits)

    @cached_property
    def pair_separator(self) -> tuple[int, int]:
        """The token that closes a pair's first text, or −1, and how many stand between the two."""
        between = len(self.backend.encode("", "")) - len(self.backend.encode(""))
        return (self._closing[0], between) if self._closing and between else (-1, 0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("backend", "chat")}

    def example(self) -> str:
        text = super().example()
        if self.form == "pair":
            return Pair(text, text)
        roles = ("user", "assistant")
        return Conversation(tuple(Turn(x, text, [], {}) for x in roles)) if self.responses else text

    def decode(self, item: Any) -> Any:
        (row,) = self._encoded([self._checked(item)])
        if isinstance(row, ShiftguardError):
            raise row
        return row

    def _decode_all(self, items: Sequence[Any]) -> list[Any]:
        rows: list[Any] = [
            item if is_ready(item) else self._of_form(self._checked(item)) for item in items
        ]
        if not (self.form == "messages" and self.chat_template):
            return self._encoded(rows)
        # To a chat model, a plain text is what a user says.
        plain = [isinstance(row, str) and form_of(row) == "text" for row in rows]
        rows = self._encoded(
            [_said(x) if is_plain else x for x, is_plain in zip(rows, plain, strict=True)]
        )
        return [
            replace(x, offsets=(np.array(x.offsets) - len(_said(""))).tolist())
            if is_plain and not isinstance(x, ShiftguardError)
            else x
            for x, is_plain in zip(rows, plain, strict=True)
        ]

    def _of_form(self, row: str | ShiftguardError) -> str | ShiftguardError:
        if isinstance(row, ShiftguardError) or self.form is None:
            return row
        form = form_of(row)
        templated = form == "messages" and self.chat_template
        if form != self.form and ("pair" in (form, self.form) or templated):
            return ShiftguardError(
                f"the guard was fitted on {_FORMS[self.form]}; pass those, or fit it on "
                + _FORMS[form]
            )
        if self.responses not in (None, has_response(row)):
            return ShiftguardError(
                "the guard was fitted on responses, and this row does not end with one"
                if self.responses
                else "the guard was fitted on prompts that it answers itself; fit it on responses"
            )
        return row

    def _checked(self, item: Any) -> str | ShiftguardError:
        try:
            text: str = super().decode(item)
            text.encode()
            return text
        except UnicodeError:
            return ShiftguardError("the text is not valid Unicode")
        except ShiftguardError as error:
            return error

    def _encoded(self, rows: list[Any]) -> list[Any]:
        """The texts among `rows` become encodings, in one call for each form."""
        forms = [form_of(row) if isinstance(row, str) else None for row in rows]
        repeated, encodings = self.frame.before + self.frame.after, {}
        for form in filter(None, set(forms)):
            found = self._encode_batch(
                form, [x for x, f in zip(rows, forms, strict=True) if f == form]
            )
            encodings[form] = (
                x
                if isinstance(x, ShiftguardError) or len(x) > repeated
                else ShiftguardError("the text has no tokens")
                for x in found
            )
        return [
            next(encodings[form]) if form else row for row, form in zip(rows, forms, strict=True)
        ]

    def _encode_batch(self, form: Form, rows: list[Any]) -> list[Any]:
        if form == "text":
            return list(self.backend.encode_batch([self.prefix + row for row in rows]))
        if form == "pair":
            return self.chat.pairs(rows)
        found = self.chat.conversations(rows, to_answer=self.responses is False)
        return [
            replace(x, exchange=row) if self.responses and not isinstance(x, ShiftguardError) else x
            for x, row in zip(found, rows, strict=True)
        ]

    def _head(self, row: Any) -> int:
        """The tokens before a pair's second text. An exported graph counts them likewise."""
        separator, between = self.pair_separator
        is_pair = getattr(row, "is_pair", False) and separator in row.ids
        return int(row.ids.index(separator)) + between if is_pair else 0

    def collate(self, rows: list[Any]) -> Inputs:
        frame, tokens = self.frame, np.array([len(row) for row in rows])
        frame = frame.for_pairs(np.array(list(map(self._head, rows))), tokens)
        counts = -((frame.before + frame.after - tokens) // frame.room)
        row = np.repeat(np.arange(len(rows)), counts)[:, None]
        frame = replace(frame, before=frame.before[row])
        window = np.arange(len(row))[:, None] - (counts.cumsum() - counts)[row]
        index, mask = frame.places(tokens[row], window, np.arange(min(tokens.max(), frame.size)))
        index = (index + (tokens.cumsum() - tokens)[row])[mask]

        def padded(field: str, fill: int = 0) -> Tensor:
            values = np.array(list(chain.from_iterable(getattr(x, field) for x in rows)))
            table = np.full(mask.shape + values.shape[1:], fill, dtype=np.int64)
            table[mask] = values[index]
            return torch.from_numpy(table)

        kwargs = {
            "input_ids": padded("ids", self.pad_id),
            "attention_mask": torch.from_numpy(mask.astype(np.int64)),
        }
        if self.token_types:
            kwargs["token_type_ids"] = padded("type_ids")
        offsets = (padded("offsets") - len(self.prefix)).clamp_min(0)
        inputs = Inputs(kwargs=kwargs, windows=torch.from_numpy(counts), offsets=offsets)
        given = [getattr(x, "exchange", None) for x in rows]
        if not any(given):
            return inputs
        places = zip(row[:, 0].tolist(), window[:, 0].tolist(), strict=True)
        return replace(inputs, exchanges=tuple(None if n else given[at] for at, n in places))

    def split(self, inputs: Inputs) -> tuple[list[Inputs], Tensor | None]:
        if inputs.windows is None:
            return [inputs], None
        return by_length(inputs, self.padding, self._closing)


def _said(text: str) -> Conversation:
    return Conversation((Turn("user", text, [], {}),))
