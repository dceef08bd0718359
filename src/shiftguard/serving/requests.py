"""From a request's body to rows for the guard. A string is never taken for a path or a URL."""

import asyncio
import base64
import io
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from fastapi import HTTPException, Request
from PIL import Image
from starlette.requests import ClientDisconnect

from shiftguard.data.images import FORMATS
from shiftguard.errors import ShiftguardError, require
from shiftguard.models import TappedModel

Field = Literal["texts", "images", "tensors"]


@dataclass(frozen=True)
class Limits:
    """For one request, but for `queue`."""

    body_bytes: int = 16 * 2**20
    rows: int = 1024
    pixels: int = 80_000_000
    characters: int = 1_000_000
    upload_seconds: float = 30.0
    queue: int = 128  # requests that are being read, waiting or running


class Texts(pydantic.BaseModel):
    texts: Annotated[list[str], pydantic.FailFast()]


class Images(pydantic.BaseModel):
    images: Annotated[
        list[str], pydantic.FailFast(), pydantic.Field(description="Files, in base64")
    ]


class Tensors(pydantic.BaseModel):
    tensors: Annotated[list[list[Any]], pydantic.FailFast()]


_BODIES: dict[Field, type[pydantic.BaseModel]] = {
    "texts": Texts,
    "images": Images,
    "tensors": Tensors,
}


class Reader:
    """A model takes one kind of input: texts, images, or tensors if it has no preprocessing."""

    def __init__(self, model: TappedModel, limits: Limits) -> None:
        fields: dict[str | None, Field] = {"text": "texts", "image": "images", None: "tensors"}
        self.field, self.limits = fields[model.modality], limits
        self.tensor = (model.signature or {}).get("0")
        require(
            model.modality or (self.tensor and "float" in self.tensor["dtype"]),
            "This guard takes neither texts, images nor one floating-point tensor of a known "
            "shape. Fit it with preprocess=, a transform or a tokenizer.",
        )

    def openapi(self) -> dict[str, Any]:
        content = {"application/json": {"schema": _BODIES[self.field].model_json_schema()}}
        if self.field == "images":
            content["image/*"] = {"schema": {"type": "string", "format": "binary"}}
        return {"requestBody": {"required": True, "content": content}}

    async def rows(self, request: Request) -> list[Any]:
        # Forms and plain text are left out: any web page could post those to a local server.
        media = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        is_file = media.startswith("image/") or media == "application/octet-stream"
        if self.field == "images" and is_file:
            return self._small_enough([await self._body(request)])
        if media != "application/json":
            files = ", or one image as image/*" if self.field == "images" else ""
            raise HTTPException(415, f"Send {self._example} as application/json{files}.")
        items = self._items(await self._body(request))
        _at_most(len(items), self.limits.rows, "rows")
        if self.field == "texts":
            _at_most(sum(map(len, items)), self.limits.characters, "characters")
            return items
        if self.field == "images":
            return self._small_enough(list(map(_from_base64, items)))
        return list(map(self._array, items))

    @property
    def _example(self) -> str:
        return f'{{"{self.field}": [...]}}'

    async def _body(self, request: Request) -> bytes:
        _at_most(int(request.headers.get("content-length", 0)), self.limits.body_bytes, "bytes")
        body = bytearray()
        try:
            async with asyncio.timeout(self.limits.upload_seconds):
                async for chunk in request.stream():
                    body += chunk
                    _at_most(len(body), self.limits.body_bytes, "bytes or more")
        except (TimeoutError, ClientDisconnect):
            seconds = self.limits.upload_seconds
            raise HTTPException(408, f"The body did not arrive within {seconds:g} s.") from None
        return bytes(body)

    def _items(self, body: bytes) -> list[Any]:
        try:
            items: list[Any] = getattr(_BODIES[self.field].model_validate_json(body), self.field)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"])) or "The body"
            raise ShiftguardError(f"{place}: {first['msg']}. Send {self._example}.") from None
        return items

    def _small_enough(self, files: list[bytes]) -> list[bytes]:
        _at_most(sum(map(_pixel_count, files)), self.limits.pixels, "pixels")
        return files

    def _array(self, values: list[Any]) -> np.ndarray:
        assert self.tensor is not None
        expected = f"Each tensor must be numbers in the shape {self.tensor['shape']}."
        try:
            array = np.array(values, dtype=np.float64)
        except (ValueError, TypeError, OverflowError):
            raise ShiftguardError(expected) from None
        require(list(array.shape) == self.tensor["shape"], expected)
        return array


def _pixel_count(file: bytes) -> int:
    """From the header alone."""
    try:
        with Image.open(io.BytesIO(file), formats=FORMATS) as image:
            return image.width * image.height
    except Image.DecompressionBombError:
        raise HTTPException(413, "An image has too many pixels. Send a smaller one.") from None
    except Exception:  # the guard gives this row an error that says why
        return 0


def _from_base64(text: str) -> bytes:
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode(encoded.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ShiftguardError(
            "Each image must be a file's bytes in base64. Paths and URLs are never opened."
        ) from None


def _at_most(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise HTTPException(
            413, f"The request has {count:,} {unit}, and the limit is {limit:,}. Send less at once."
        )
