"""A second, general encoder, whose features the detector reads beside the model's."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities import Vectors
from shiftguard.modalities.pairing import OwnInputs, same_inputs
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models import texts
from shiftguard.models.dual_encoder import is_zero_shot
from shiftguard.models.tapped import TappedModel

GENERAL_CLASSES = 1000  # a model that tells as many apart has general features of its own


def split_encoder(given: Any) -> tuple[Any, Any]:
    """The encoder, and its preprocessing if that was given too."""
    if not isinstance(given, tuple):
        return given, None
    require(
        len(given) == 2, "encoder takes a hub name, a folder, a module or (module, preprocess)."
    )
    return given[0], given[1]


@contextmanager
def about_the_encoder() -> Iterator[None]:
    """The messages of loading speak of the model."""
    try:
        yield
    except ShiftguardError as error:
        raise type(error)(f"The encoder cannot be used. {error}") from error


def paired_with(model: TappedModel, encoder: TappedModel) -> TappedModel:
    """The model with that encoder, and with a modality that prepares rows for both."""
    ours, theirs = model.modality, encoder.modality
    if encoder.shares_inputs:
        _require_same_inputs(model, encoder)
    else:
        require(
            type(ours) is not Vectors,
            f"The encoder {encoder.title} reads {theirs.plural}, and the model takes only tensors, "
            "since its preprocessing is not known. Pass preprocess=.",
        )
        require(
            ours.plural == theirs.plural,
            f"The model reads {ours.plural}, and the encoder {encoder.title} reads "
            f"{theirs.plural}. Choose one such as {ours.general_encoder}.",
        )
    model = copy.copy(model)
    model.encoder, encoder.is_second = encoder, True
    model.modality = ours.paired(
        same_inputs if encoder.shares_inputs else OwnInputs(encoder.modality)
    )
    return model


def suggested_encoder(model: TappedModel) -> str | None:
    """A model that was trained for a few classes has discarded what would tell others apart."""
    narrow = model.logit_task and not model.probed and model.logit_count < GENERAL_CLASSES
    general = model.encoder or is_zero_shot(model.module)
    return model.modality.general_encoder if narrow and not general else None


def _require_same_inputs(model: TappedModel, encoder: TappedModel) -> None:
    """Another vocabulary's ids would run, and mean nothing."""
    ours, theirs = model.modality, encoder.modality
    alike = _vocabulary(model.module) == _vocabulary(encoder.module) or ours.reads_files
    if isinstance(ours, Tokenizer) and isinstance(theirs, Tokenizer):
        window = texts.position_limit(encoder.module) or ours.window
        alike = alike and window >= ours.window and ours.padding in (theirs.padding, "none")
        encoder.modality = copy.copy(theirs)
        encoder.modality.padding = ours.padding
    require(
        alike,
        f"The encoder {encoder.title} has no preprocessing of its own, and cannot take the "
        "model's tokens. Pass encoder=(module, tokenizer).",
    )


def _vocabulary(module: nn.Module) -> int:
    tables = (x for x in module.modules() if isinstance(x, nn.Embedding))
    return max((table.num_embeddings for table in tables), default=0)
