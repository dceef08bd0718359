"""Rows of several texts: pairs and conversations.

Each is a string, which is what verdicts and reports show of it and what offsets refer to.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from shiftguard.errors import ShiftguardError, require

Form = Literal["text", "pair", "messages"]
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MOST_TURNS = 10_000


class Pair(str):
    """Two texts that a model reads together: a query and a passage, or a prompt and its response.

    As a string, it is the two with a line break between them.

    Args:
        first: The query, premise or prompt.
        second: The passage, hypothesis or response.

    Raises:
        ShiftguardError: One of them is no text.
    """

    first: str
    second: str

    def __new__(cls, first: str, second: str) -> Self:
        for name, text in (("first", first), ("second", second)):
            require(isinstance(text, str), f"the pair has no {name} text")
        pair = super().__new__(cls, f"{first}\n{second}")
        pair.first, pair.second = first, second
        return pair

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.first, self.second


class Turn(NamedTuple):
    role: str
    content: str
    tool_calls: list[Any]  # as chat templates take them
    more: dict[str, str]  # such as the name of a tool

    @property
    def text(self) -> str:
        """With its tool calls written out."""
        calls = (x["function"] for x in self.tool_calls)
        lines = (f"{x['name']}({json.dumps(x['arguments'], ensure_ascii=False)})" for x in calls)
        return "\n".join(filter(None, (self.content, *lines)))

    @property
    def message(self) -> dict[str, Any]:
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": self.role, "content": self.content, **calls, **self.more}


class Conversation(str):
    """As a string, it has "role: content" for each turn, with line breaks between them."""

    turns: tuple[Turn, ...]

    def __new__(cls, turns: tuple[Turn, ...]) -> Self:
        conversation = super().__new__(cls, "\n".join(f"{x.role}: {x.text}" for x in turns))
        conversation.turns = turns
        return conversation

    def __getnewargs__(self) -> tuple[tuple[Turn, ...]]:  # type: ignore[override]
        return (self.turns,)

    @property
    def starts(self) -> list[int]:
        """Where each turn's text begins."""
        ends = np.cumsum([len(x.role) + len(x.text) + 3 for x in self.turns]) - 1
        return [int(end) - len(x.text) for end, x in zip(ends, self.turns, strict=True)]


class Malformed(str):
    """What was meant as a pair or a conversation. The string says what is wrong with it."""


def form_of(row: str) -> Form:
    if isinstance(row, Conversation):
        return "messages"
    return "pair" if isinstance(row, Pair) else "text"


def has_response(row: Any) -> bool:
    if isinstance(row, Conversation):
        return len(row.turns) > 1 and row.turns[-1].role == "assistant"
    return isinstance(row, Pair)


def changed(row: str, function: Callable[[str], str]) -> str:
    """With `function` applied to each of its texts, but for the application's own instructions."""
    if isinstance(row, Conversation):
        turns = (
            x._replace(content=function(x.content)) if x.role in ("user", "assistant") else x
            for x in row.turns
        )
        return Conversation(tuple(turns))
    if isinstance(row, Pair):
        return Pair(function(row.first), function(row.second))
    return row if isinstance(row, Malformed) else function(row)


def is_message(value: Any) -> bool:
    """A table's row may have a role too, and then has its input under a known name."""
    return (
        isinstance(value, Mapping)
        and isinstance(value.get("role"), str)
        and not value.keys() & {"text", "messages", "prompt"}
    )


def as_row(value: Any) -> Any:
    """The pair or conversation that a list or a dict means. Anything else stays as it is."""
    if isinstance(value, Mapping):
        return conversation_of(value) if "role" in value else value
    of_objects = isinstance(value, np.ndarray) and value.dtype.kind in "OU" and value.ndim == 1
    if not (of_objects or isinstance(value, list | tuple)):
        return value
    if not len(value) or any(isinstance(x, Mapping) for x in value):
        return conversation_of(value)
    if not any(isinstance(x, str) for x in value):
        return value  # token ids
    return pair_of(*value) if len(value) == 2 else Malformed("a list of texts must be a pair")


def as_json(row: str) -> dict[str, Any]:
    """The cells of a table that hold the row."""
    if isinstance(row, Conversation):
        return {"messages": [turn.message for turn in row.turns]}
    return {"text": row.first, "text_pair": row.second} if isinstance(row, Pair) else {"text": row}


def pair_of(first: Any, second: Any) -> Pair | Malformed:
    try:
        return Pair(first, second)
    except ShiftguardError as error:
        return Malformed(error)


def conversation_of(messages: Any) -> Conversation | Malformed:
    """From a list of messages, its JSON, or lists of roles and contents as `datasets` has them."""
    try:
        if isinstance(messages, str):
            messages = json.loads(messages)
        if isinstance(messages, Mapping) and _is_list(messages.get("role")):
            cells = zip(*messages.values(), strict=True)
            messages = [dict(zip(messages, values, strict=True)) for values in cells]
        require(_is_list(messages), "the messages are no list of roles and contents")
        require(len(messages), "the conversation has no messages")
        require(
            len(messages) <= _MOST_TURNS,
            f"the conversation has {len(messages):,} messages; the limit is {_MOST_TURNS:,}",
        )
        turns = tuple(_turn(x, f"message {at}") for at, x in enumerate(messages, 1))
        require(any(turn.text.strip() for turn in turns), "every message is empty")
        return Conversation(turns)
    except ShiftguardError as error:
        return Malformed(error)
    except (ValueError, TypeError, RecursionError):
        return Malformed(
            "the messages are neither a list of roles and contents nor its JSON, "
            "which has double quotes"
        )


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def _turn(message: Any, name: str) -> Turn:
    require(isinstance(message, Mapping), f"{name} is no dict of a role and a content")
    role, content, calls = (message.get(key) for key in ("role", "content", "tool_calls"))
    require(
        isinstance(role, str) and role.lower() in ROLES,
        f"{name} has the role {role!r:.40}, which is none of {', '.join(ROLES)}",
    )
    calls = [_call(call, name) for call in (() if calls is None else calls)]
    if message.get("function_call"):
        calls.append(_call(message["function_call"], name))
    content = message.get("refusal") if content is None else content
    require(content is not None or calls, f"{name} has no content and no tool calls")
    if _is_list(content):
        content = "".join(_part(part, name) for part in content)
    require(isinstance(content, str | None), f"the content of {name} is no text")
    more = {x: message[x] for x in ("name", "tool_call_id") if isinstance(message.get(x), str)}
    return Turn(str(role).lower(), content or "", calls, more)


def _part(part: Any, name: str) -> str:
    if isinstance(part, str):
        return part
    require(isinstance(part, Mapping), f"the content of {name} is no text")
    kind = part.get("type") or "text"
    require(kind in _TEXT_PARTS, f"{name} has a part of type {kind!r:.40}; only text can be judged")
    text: str = part.get("refusal" if kind == "refusal" else "text")
    require(isinstance(text, str), f"{name} has a part without a text")
    return text


def _call(call: Any, name: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ShiftguardError(f"{name} has a tool call without a name")
    # Arrays come from pandas. APIs send the arguments as JSON, and templates take a dict.
    arguments: Any = function.get("arguments") or {}
    try:
        written = isinstance(arguments, str)
        arguments = json.loads(arguments if written else json.dumps(arguments, default=_plain))
    except ValueError:  # a model may have written broken JSON, which is judged as it stands
        pass
    known = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    function = {"name": function["name"], "arguments": arguments}
    return {**known, "type": "function", "function": function}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
