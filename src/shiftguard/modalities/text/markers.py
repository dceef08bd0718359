"""Markers are the tokens that give a text its structure. What a user types never becomes one."""

import json
import re
from dataclasses import dataclass
from typing import Any

import tokenizers

# A noncharacter, which Unicode keeps for a program's own use. It breaks up a marker that is typed.
ESCAPE = "\ufdd0"


@dataclass(frozen=True)
class Encoded:
    """What `collate` reads of the tokenizers library's encodings, for a pair or a conversation."""

    ids: list[int]
    type_ids: list[int]
    offsets: list[Any]
    is_pair: bool = False
    exchange: str | None = None  # the row itself, if its response may be scored

    def __len__(self) -> int:
        return len(self.ids)


class Markers:
    """The special tokens, and other added ones that the chat template writes, such as <think>."""

    def __init__(self, definition: str, template: str) -> None:
        spec = json.loads(definition) | {"padding": None, "truncation": None}
        model = spec["model"]
        if model.get("dropout"):
            model["dropout"] = None
        self.marked = tokenizers.Tokenizer.from_str(json.dumps(spec))
        added = spec["added_tokens"]
        for token in added:
            tag = re.fullmatch(r"<.+>|\[.+\]", token["content"])
            token["special"] |= bool(template and tag and (tag[0] in template or "<|" in tag[0]))
        self.ids = {token["content"]: token["id"] for token in added if token["special"]}
        longest_first = sorted(self.ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._starts = re.compile(f"(?={self._pattern.pattern}).", re.DOTALL)

        # These models would find a marker in their own vocabulary too.
        hidden = self.ids.keys() - {model.get("unk_token")}
        if model["type"] == "Unigram":
            hidden &= {piece for piece, _ in model["vocab"]}
            model["vocab"] = [[ESCAPE * (x in hidden) + x, score] for x, score in model["vocab"]]
        elif model["type"] in ("WordLevel", "WordPiece"):
            hidden &= model["vocab"].keys()
            model["vocab"] = {ESCAPE * (x in hidden) + x: at for x, at in model["vocab"].items()}
        else:
            hidden = set()
        spec["added_tokens"] = [token for token in added if token["content"] not in hidden]
        self.literal = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self.literal.encode_special_tokens = True

    def escaped(self, value: Any) -> Any:
        """A text, or JSON of texts, in which no marker is spelt."""
        if isinstance(value, str):
            # Looking ahead finds those that overlap too.
            return self._starts.sub(rf"\g<0>{ESCAPE}", value.replace(ESCAPE, "\ufffd"))
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(x) for key, x in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list) else value

    def encode(self, texts: list[str]) -> list[tuple[list[int], list[Any]]]:
        """Ids and offsets, without added special tokens. Offsets do not count the escapes."""
        ordinary = [text for text in texts if ESCAPE not in text]
        found = iter(self.marked.encode_batch(ordinary, add_special_tokens=False))
        return [
            self._in_stretches(text) if ESCAPE in text else ((x := next(found)).ids, x.offsets)
            for text in texts
        ]

    def _in_stretches(self, text: str) -> tuple[list[int], list[Any]]:
        stretches = [x.replace(ESCAPE, "") for x in self._pattern.split(text)]
        encodings = self.literal.encode_batch(stretches, add_special_tokens=False)
        markers = [*self._pattern.findall(text), ""]
        ids, offsets, at = [], [], 0
        for stretch, encoding, marker in zip(stretches, encodings, markers, strict=True):
            ids += encoding.ids
            offsets += [(at + start, at + end) for start, end in encoding.offsets]
            at += len(stretch) + len(marker)
            if marker:
                ids.append(self.ids[marker])
                offsets.append((at - len(marker), at))
        return ids, offsets
