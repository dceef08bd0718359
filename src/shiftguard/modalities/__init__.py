"""Kinds of input. A modality knows how to decode, collate, split, explain and shift its own."""

from shiftguard.modalities.base import Modality
from shiftguard.modalities.image.preprocessing import Images
from shiftguard.modalities.text.texts import Texts
from shiftguard.modalities.vectors import Vectors

BY_NAME: dict[str | None, type[Modality]] = {"image": Images, "text": Texts, None: Vectors}

__all__ = ["BY_NAME", "Images", "Modality", "Texts", "Vectors"]
