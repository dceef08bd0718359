"""The class of each row that `fit` has read, and the probe that labels teach an encoder."""

from dataclasses import replace

import torch
from torch import Tensor

from shiftguard.core import Reference, progress
from shiftguard.data.labels import UNLABELLED, require_better_than_chance
from shiftguard.errors import require
from shiftguard.guard.extraction import Extraction
from shiftguard.models import TappedModel
from shiftguard.models.probe import fit_probe


def takes_labels(model: TappedModel) -> bool:
    return model.head is None or model.head.task == "classification"


def with_probe(model: TappedModel, data: Reference, classes: list[str]) -> TappedModel:
    if len(classes) < 2:
        require(
            not model.probed or model.site is None,
            f'head="probe" needs labels of two classes or more, and the data has {len(classes)}.',
        )
        return model
    labelled = data[data.labels != UNLABELLED]
    # Rare classes come first, so that bounding the sample loses none of them.
    order = labelled.shuffled()
    ordered, by_class = labelled.labels[order].sort(stable=True)
    turn = torch.arange(len(order)) - torch.searchsorted(ordered, ordered)
    rows = max(len(labelled.sample()), len(classes))
    sample = labelled[order[by_class][turn.argsort(stable=True)[:rows]].sort().values]
    with progress.task("Learning a probe"):
        return model.with_probe(fit_probe(sample.map(lambda x: x.features), sample.labels), classes)


def class_indices(model: TappedModel, extraction: Extraction) -> Tensor:
    predictions = extraction.predictions
    if model.classes is None or not takes_labels(model):
        return torch.zeros_like(predictions)
    if model.probe:
        return extraction.labels.own_indices(model.classes)
    labels = extraction.labels.indices(model.classes)
    require_better_than_chance(labels, predictions, len(model.classes))
    return torch.where(labels == UNLABELLED, predictions, labels)


def completed(data: Reference) -> Reference:
    """Rows without a label take the probe's prediction."""
    missing = data.labels == UNLABELLED
    if not missing.any():
        return data
    predicted = data[missing].map(lambda signals: signals.z.argmax(1)).cpu()
    return replace(data, labels=data.labels.masked_scatter(missing, predicted))
