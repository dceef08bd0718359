"""From a request's body to rows for the guard. A string is never taken for a path or a URL."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import pydantic
from fastapi import HTTPException, Request

from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities import Texts
from shiftguard.modalities.text.rows import as_row, conversation_of
from shiftguard.models import TappedModel

_TEXT_FIELDS: dict[str, Any] = {
    "texts": (list[str], None),
    "pairs": (list[tuple[str, str]], "Queries with passages, or prompts with responses"),
    "messages": (list[Any], "One conversation of roles and contents, or a list of conversations"),
}


@dataclass(frozen=True)
class Limits:
    """What the server refuses: 413 for too large a request, 408 for too slow, 503 for too many.

    Args:
        body_bytes: Of one request's body.
        rows: Inputs in one request.
        pixels: Of one request's images together, told from their headers.
        characters: Of one request's texts together.
        upload_seconds: For a body to arrive.
        queue: Requests that are waiting or running at once. Four times as many may be uploading.
        header_seconds: For a request's headers to arrive.
        streams: Named streams. A request for one more gets 429.
    """

    body_bytes: int = 16 * 2**20
    rows: int = 1024
    pixels: int = 80_000_000
    characters: int = 1_000_000
    upload_seconds: float = 30.0
    queue: int = 128
    header_seconds: float = 10.0
    streams: int = 64


class Reader:
    """A model takes one kind of input: texts, images, or tensors if it has no preprocessing."""

    def __init__(self, model: TappedModel, limits: Limits) -> None:
        self.modality, self.limits = model.modality, limits
        decodes = self.modality.example() is not None
        tensor = None if decodes else (model.signature or {}).get("0")
        require(
            decodes or (tensor and "float" in tensor["dtype"]),
            "This guard takes neither texts, images nor one floating-point tensor of a known "
            "shape. Fit it with preprocess=, a transform or a tokenizer.",
        )
        self.shape = tensor and tensor["shape"]
        self.takes_a_file = decodes and self.modality.reads_files
        self.field = self.modality.plural
        self.usage = f'Send {{"{self.field}": [...]}}'
        about = "Files, in base64" if self.takes_a_file else None
        rows = list[str] if decodes else list[list[Any]]
        fields: Any = {self.field: (rows, pydantic.Field(description=about, fail_fast=True))}
        if isinstance(self.modality, Texts):
            self.usage += ', {"pairs": [[first, second], ...]} or {"messages": [...]}'
            fields = {
                name: (kind, pydantic.Field(None, description=about, fail_fast=True))
                for name, (kind, about) in _TEXT_FIELDS.items()
            }
        self.schema = pydantic.create_model(self.field.title(), **fields)

    def openapi(self) -> dict[str, Any]:
        content = {"application/json": {"schema": self.schema.model_json_schema()}}
        if self.takes_a_file:
            content["image/*"] = {"schema": {"type": "string", "format": "binary"}}
        return {"requestBody": {"required": True, "content": content}}

    async def rows(self, request: Request, body: Callable[[], Awaitable[bytes]]) -> list[Any]:
        # Forms and plain text are left out: any web page could post those to a local server.
        media = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        is_file = media.startswith("image/") or media == "application/octet-stream"
        if self.takes_a_file and is_file:
            rows: list[Any] = [await body()]
        elif media == "application/json":
            rows = self._parse(await body())
        else:
            files = ", or one image as image/*" if self.takes_a_file else ""
            raise HTTPException(415, f"{self.usage} as application/json{files}.")
        unit = self.modality.unit
        at_most(sum(map(self.modality.size, rows)), getattr(self.limits, unit), unit)
        require(
            not self.shape or all(list(row.shape) == self.shape for row in rows),
            f"Each tensor must be numbers in the shape {self.shape}.",
        )
        return rows

    def _parse(self, body: bytes) -> list[Any]:
        try:
            given = self.schema.model_validate_json(body)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"])) or "The body"
            raise ShiftguardError(f"{place}: {first['msg']}. {self.usage}.") from None
        names = list(given.model_fields_set)
        require(len(names) == 1, f"{self.field}: Exactly one field is required. {self.usage}.")
        items = getattr(given, names[0])
        if names == ["messages"] and items and isinstance(items[0], dict):
            items = [items]
        at_most(len(items), self.limits.rows, "rows")
        read = {"messages": conversation_of, "pairs": as_row}.get(names[0], self.modality.from_json)
        return list(map(read, items))


def at_most(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise HTTPException(
            413, f"The request has {count:,} {unit}, and the limit is {limit:,}. Send less at once."
        )
