"""The model's modality, as the fitting data completes it."""

import copy
from collections.abc import Collection, Sequence

from shiftguard.data import Source
from shiftguard.data.settling import settle
from shiftguard.modalities import Modality
from shiftguard.models import Need, TappedModel
from shiftguard.models.generation import reads_output


def settled(
    model: TappedModel, sources: Sequence[Source | None], needs: Collection[Need] = ()
) -> tuple[TappedModel, list[Source | None]]:
    """The model for a fit on `sources`, and the sources to read. `model` stays as it was."""
    modality, sources = settle(model.modality.for_model(model.module), sources, reads_output(needs))
    return model if modality is model.modality else with_modality(model, modality), sources


def with_modality(model: TappedModel, modality: Modality) -> TappedModel:
    model = copy.copy(model)
    model.modality = modality
    return model
