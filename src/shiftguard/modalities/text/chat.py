"""Encoding pairs and conversations, and telling a response from its prompt."""

import json
from functools import cached_property, partial
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from shiftguard.errors import ShiftguardError, first_line, require
from shiftguard.modalities.text.markers import ESCAPE, Encoded, Markers
from shiftguard.modalities.text.rows import Conversation, Pair, Turn


class Exchange(NamedTuple):
    """Token ids, for teacher forcing."""

    prompt: list[int]
    response: list[int]


class Chat:
    """Without a template, turns are joined by the token that closes a text, or by line breaks."""

    def __init__(
        self, definition: str, template: str | None, named: dict[str, str], prefix: str
    ) -> None:
        self.markers = Markers(definition, template or "")
        self.template, self.named, self.prefix = template, named, prefix
        marked = self.markers.marked
        sample = marked.encode(f"a {marked.decode(range(min(300, marked.get_vocab_size())))}")
        special = sample.special_tokens_mask
        self.opening: list[int] = sample.ids[: special.index(0)]
        self.closing: list[int] = sample.ids[len(sample) - special[::-1].index(0) :]
        closer = marked.id_to_token(self.closing[0]) if self.closing else None
        self.separator: str = closer if closer and closer in self.markers.ids else "\n"
        self._shown: dict[str, bool] = {}

    @cached_property
    def _apply_template(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        # Rendering needs no vocabulary.
        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        apply = PreTrainedTokenizerFast(tokenizer_object=empty).apply_chat_template
        return partial(apply, chat_template=self.template, tokenize=False, **self.named)

    def pairs(self, pairs: list[Pair]) -> list[Any]:
        """Their offsets are those of the prefix and the pair as one string."""
        texts = [(self.prefix + pair.first, pair.second) for pair in pairs]
        rows: list[Any] = []
        for pair, x in zip(pairs, self.markers.literal.encode_batch(texts), strict=True):
            sides, second = x.sequence_ids, len(self.prefix) + len(pair.first) + 1
            moved = np.array([second if side == 1 else 0 for side in sides])[:, None]
            if 0 in sides and 1 in sides:
                rows.append(Encoded(x.ids, x.type_ids, (x.offsets + moved).tolist(), True, pair))
            else:
                rows.append(ShiftguardError("a text of the pair has no tokens"))
        return rows

    def conversations(self, conversations: list[Conversation], to_answer: bool) -> list[Any]:
        """Their offsets are those of the prefix and the conversation as one string."""
        rows: list[Any] = []
        for conversation in conversations:
            try:
                rows.append(self._rendered(conversation.turns, add_generation_prompt=to_answer))
            except ShiftguardError as error:
                rows.append(error)
        encoded = iter(self.markers.encode([row for row in rows if isinstance(row, str)]))
        return [
            self._framed(conversation, row, *next(encoded)) if isinstance(row, str) else row
            for conversation, row in zip(conversations, rows, strict=True)
        ]

    def exchange(self, row: Pair | Conversation, has_encoder: bool) -> Exchange:
        """Of a pair, or of a conversation whose last turn is the assistant's."""
        escaped = self.markers.escaped
        if isinstance(row, Pair):
            texts = [self.prefix + escaped(row.first), escaped(row.second)]
        elif self.template and not has_encoder:
            return self._templated_exchange(row.turns)
        else:
            end = "" if has_encoder else self.separator
            texts = [self._rendered(row.turns[:-1]) + end, escaped(row.turns[-1].text)]
        (prompt, _), (response, _) = self.markers.encode(texts)
        if has_encoder:
            return Exchange(*([*self.opening, *x, *self.closing] for x in (prompt, response)))
        return Exchange(self.opening + prompt, response)

    def _templated_exchange(self, turns: tuple[Turn, ...]) -> Exchange:
        """The response ends with the marker that closes it, after which a model writes nothing."""
        texts = [self._rendered(turns[:-1], add_generation_prompt=True), self._rendered(turns)]
        (prompt, _), (whole, _) = self.markers.encode(texts)
        start = sum(takewhile(bool, map(eq, prompt, whole)))
        markers = set(self.markers.ids.values())
        ends = (at + 1 for at in range(len(whole) - 1, start - 1, -1) if whole[at] in markers)
        return Exchange(whole[:start], whole[start : next(ends, None)])

    def _rendered(self, turns: tuple[Turn, ...], **options: Any) -> str:
        escaped = self.markers.escaped
        if self.template is None:
            return self.prefix + self.separator.join(escaped(x.text) for x in turns if x.text)
        if "tool_calls" not in self.template:  # which would drop them
            turns = tuple(x._replace(content=x.text, tool_calls=[]) for x in turns)
        messages = [escaped(turn.message) for turn in turns]
        if asking := next((x for x in messages if x["role"] == "user"), None):
            asking["content"] = self.prefix + asking["content"]
        try:
            rendered: str = self._apply_template(messages, **options)
        except Exception as error:  # a template raises what it likes
            reason = first_line(error)[:200]
            raise ShiftguardError(f"the model's chat template refuses it: {reason}") from error
        for turn in turns:
            require(
                turn.role == "assistant" or self._shows(turn.role),
                f"the model's chat template leaves out the role {turn.role!r}",
            )
        # JSON may have spelt the escape out.
        typed = ESCAPE in json.dumps(messages, ensure_ascii=False)
        return rendered.replace(json.dumps(ESCAPE)[1:-1], ESCAPE) if typed else rendered

    def _shows(self, role: str) -> bool:
        """Some templates pass over a role that they do not know."""
        shown = self._shown
        if role not in shown:
            before = () if role in ("system", "developer", "user") else ("user", "assistant")
            messages = [{"role": x, "content": "a"} for x in (*before, role, "user")]
            messages[len(before)]["content"] = "shown?"
            try:
                shown[role] = "shown?" in self._apply_template(messages)
            except Exception:  # it is strict, and has taken the row itself
                shown[role] = True
        return shown[role]

    def _framed(
        self, conversation: Conversation, rendered: str, ids: list[int], offsets: list[Any]
    ) -> Encoded | ShiftguardError:
        if not ids:
            return ShiftguardError("the conversation has no tokens")
        # What the template has added spans nothing.
        rendered, spans, at = rendered.replace(ESCAPE, ""), np.array(offsets), 0
        moved, ends = np.zeros_like(spans), np.maximum.accumulate(spans[:, 1])
        for turn, start in zip(conversation.turns, conversation.starts, strict=True):
            text = turn.content.strip() if self.template else turn.text
            # The search is bounded, for a template that rewrites every turn.
            found = rendered.find(text, at, at + len(text) + 20_000) if text else -1
            if found >= 0:
                at, start = found + len(text), start + turn.text.index(text) + len(self.prefix)
                own = slice(*np.searchsorted(ends, [found, at], side="right"))
                moved[own] = spans[own].clip(found, at) - found + start
        before, after = ([], []) if self.template else (self.opening, self.closing)
        ids = [*before, *ids, *after]
        spans = np.pad(moved, ((len(before), len(after)), (0, 0)))
        return Encoded(ids, [0] * len(ids), spans.tolist())
