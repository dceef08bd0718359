"""The most unknown rows, as thumbnails or as texts with their telling tokens marked."""

import base64
import io
from collections.abc import Sequence
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from shiftguard.data import Source
from shiftguard.errors import ShiftguardError
from shiftguard.guard.review.heat import with_heat
from shiftguard.guard.review.tally import Outlier
from shiftguard.modalities import Images, Modality
from shiftguard.modalities.image.decoding import decode
from shiftguard.modalities.text.explanation import Token

_SIDE, _HEATED_SIDE = 160, 400
_CHARACTERS = 320


class Span(NamedTuple):
    text: str
    weight: float = 0.0  # 1 for the token that raised the score most


class Example(NamedTuple):
    row: Outlier
    name: str
    picture: str | None  # a data URL
    coarse: bool  # few pixels, which are shown as squares
    spans: list[Span]


def examples(rows: Sequence[Outlier], source: Source, modality: Modality) -> list[Example]:
    """Reads the source again as far as the last of these rows, and decodes only them."""
    wanted = {row.position for row in rows if row.text is None}
    reached = islice(source.rows(), max(wanted, default=-1) + 1)
    items = {at: row.item for at, row in enumerate(reached) if at in wanted}
    return [example(row, items.get(row.position), modality) for row in rows]


def example(row: Outlier, item: Any, modality: Modality) -> Example:
    side = _SIDE if row.heatmap is None else _HEATED_SIDE
    picture = None if item is None or row.text is not None else _thumbnail(item, modality, side)
    name = f"row {row.source}" if row.source.isdigit() else PurePath(row.source).name
    if picture and row.heatmap is not None:
        picture = with_heat(picture, row.heatmap)
    if picture:
        coarse = max(picture.size) <= 32
        return Example(row, name, _data_url(picture, "png" if coarse else "jpeg"), coarse, [])
    return Example(row, name, None, False, _spans(row.text or "", row.explanation or []))


def _thumbnail(item: Any, modality: Modality, side: int) -> Image.Image | None:
    if isinstance(item, Tensor | np.ndarray) and not modality.needs_decoding(item):
        values = item.float().cpu().numpy() if isinstance(item, Tensor) else item.astype(float)
        if values.ndim != 3 or len(values) not in (1, 3):
            return None
        # Its normalisation is unknown, so its own range is spread from black to white.
        levels = 255 * (values - values.min()) / (np.ptp(values) or 1)
        item = Image.fromarray(np.dstack([*levels] * (3 // len(levels))).astype(np.uint8))
    try:
        picture = (modality.picture if isinstance(modality, Images) else decode)(item, side).copy()
    except ShiftguardError:  # no image, or gone since it was judged
        return None
    picture.thumbnail((side, side))
    picture.info = {}  # comments and colour profiles may be private, or large
    return picture


def _data_url(picture: Image.Image, kind: str) -> str:
    picture.save(file := io.BytesIO(), kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _spans(text: str, tokens: Sequence[Token]) -> list[Span]:
    """Of a long text, the stretch around its heaviest token."""
    heaviest = max(tokens, key=lambda token: token["weight"], default=None)
    centre = heaviest["start"] if heaviest else 0
    at = start = max(0, min(centre - _CHARACTERS // 3, len(text) - _CHARACTERS))
    end, spans = start + _CHARACTERS, [Span("…" if start else "")]
    for token in sorted(tokens, key=lambda token: token["start"]):
        if heaviest and at <= token["start"] < end:
            stop, weight = min(token["end"], end), token["weight"] / (heaviest["weight"] or 1)
            spans += [Span(text[at : token["start"]]), Span(text[token["start"] : stop], weight)]
            at = stop
    return [*spans, Span(text[at:end] + ("…" if end < len(text) else ""))]
