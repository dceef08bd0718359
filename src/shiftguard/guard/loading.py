"""Opening a saved guard."""

import os
from pathlib import Path
from typing import Any

from shiftguard.core import plain_tensors
from shiftguard.guard import saving
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.guard import Guard
from shiftguard.guard.saved import SavedGuard
from shiftguard.guard.stream import Stream
from shiftguard.models import TappedModel
from shiftguard.models.loading import DeviceLike, EncoderLike, ModelLike


def load(
    folder: str | os.PathLike[str],
    model: ModelLike | None = None,
    *,
    preprocess: Any = None,
    encoder: EncoderLike | None = None,
    device: DeviceLike = None,
) -> Guard:
    """Opens a saved guard, of this or any earlier release.

    Args:
        folder: What `Guard.save` or `shiftguard fit` wrote.
        model: A module of your own, which is passed again. A model by name is found by itself.
        preprocess: Likewise, a preprocessing function of your own.
        encoder: Likewise, a second encoder of your own, as it was passed to `Guard`.
        device: By default a GPU for a model by name, and a module's own device.

    Returns:
        The guard.

    Raises:
        ShiftguardError: The folder is damaged, a plug-in that it uses is missing, or the model is
            not the one that the guard was fitted with.
    """
    with plain_tensors():
        saved = saving.read(Path(folder), SavedGuard)
        guard = guard_of(saved.restore(Path(folder), model, preprocess, device, encoder))
        guard.model.watch.follow(model)
    return guard


def guard_of(parts: tuple[TappedModel, Fitted, Stream]) -> Guard:
    guard = Guard.__new__(Guard)
    guard.__setstate__(parts)
    return guard
