"""The model's modality, as the fitting data and a saved guard complete it."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from shiftguard.data import Source
from shiftguard.data.settling import settle
from shiftguard.modalities import Images, Modality
from shiftguard.models import Need, TappedModel
from shiftguard.models.generation import reads_output


def settled(
    model: TappedModel, sources: Sequence[Source | None], needs: Collection[Need] = ()
) -> tuple[TappedModel, list[Source | None]]:
    """The model for a fit on `sources`, and the sources to read. `model` stays as it was."""
    modality, sources = settle(model.modality.for_model(model.module), sources, reads_output(needs))
    if modality is not model.modality:
        model = copy.copy(model)
        model.modality = modality
    return model, sources


def saved_range(model: TappedModel) -> tuple[Any, ...] | None:
    """It is saved beside the preprocessing, which may be a function of the user's."""
    return model.modality.value_range if isinstance(model.modality, Images) else None


def restored(model: TappedModel, value_range: tuple[Any, ...] | None) -> Modality:
    modality = model.modality.for_model(model.module)
    return modality.with_value_range(value_range) if isinstance(modality, Images) else modality
