"""The class of each row that `fit` has read, and the probe that labels teach an encoder."""

from dataclasses import replace

import torch
from torch import Tensor

from shiftguard.core import Reference, progress
from shiftguard.data.columns import canonical
from shiftguard.data.labels import UNLABELLED, Label, Labels, require_better_than_chance
from shiftguard.errors import require
from shiftguard.guard.extraction import Extraction
from shiftguard.models import TappedModel
from shiftguard.models.dual_encoder import is_zero_shot
from shiftguard.models.probe import NamedProbe, fit_probe


def takes_labels(model: TappedModel) -> bool:
    return model.logit_task in (None, "classification")


def probe_labels(
    model: TappedModel, extraction: Extraction, rows: Tensor
) -> tuple[list[str], Tensor]:
    """The classes that a probe is to learn from `rows`, and every row's index into them."""
    labels, classes = extraction.labels, model.class_names
    if classes is None:
        classes = labels.own_classes(rows)
        return classes, labels.own_indices(classes)
    require(
        labels.present(),
        f"classes= names {len(classes)} classes, but the model gives no logits for them and the "
        "data has no labels to learn them from. Add labels, or leave classes= out.",
    )
    indices = _named_indices(labels, classes)
    missing = [name for at, name in enumerate(classes) if not (indices[rows] == at).any()]
    require(
        not missing,
        f"No fitting row has the class {next(iter(missing), '')!r} of classes=, so a probe cannot "
        "learn it. Add rows of that class, or take it out of classes=.",
    )
    return classes, indices


def _named_indices(labels: Labels, classes: list[str]) -> Tensor:
    """A label with a name must be one of `classes`; one with only a number indexes them."""
    known = set(map(canonical, classes))
    for label in labels.present():
        by_number = label.number is not None and label.name in (None, str(label.number))
        require(
            canonical(label) in known or (by_number and label.number in range(len(classes))),
            f"The label {str(label)!r} is not one of classes= ({'; '.join(classes[:3])}; ...). "
            "Name every class of the data there, or leave classes= out.",
        )
    return labels.indices(classes)


def with_probe(model: TappedModel, data: Reference, classes: list[str]) -> TappedModel:
    if len(classes) < 2:
        require(
            not (model.class_names or (model.probed and model.site)),
            f"A probe needs labels of two classes or more, and the data has {len(classes)}.",
        )
        return model
    labelled = data[data.labels != UNLABELLED]
    sample = labelled.balanced(max(len(labelled.sample()), len(classes)))
    features = sample.map(lambda signals: signals.features)
    if not (model.probed or model.pooling or model.task):
        _require_embedding(features.cpu(), sample.labels, classes)
    with progress.task("Learning a probe"):
        probe = fit_probe(features, sample.labels)
    named = model.class_names is not None
    return model.with_probe(NamedProbe(probe.weight, probe.bias) if named else probe, classes)


def _require_embedding(outputs: Tensor, labels: Tensor, classes: list[str]) -> None:
    """A bare module that ends as an encoder does may still be a classifier, and labels show it."""
    columns = torch.tensor([int(x) if x.isdecimal() else -1 for x in classes])
    right = (outputs.argmax(1) == columns[labels]).float()
    recall = labels.bincount(right) / labels.bincount()
    require(
        outputs.shape[1] != len(classes) and recall.min() <= 0.5,
        f"The model ends as an encoder does, but its {outputs.shape[1]} outputs fit the data's "
        f'{len(classes)} classes as logits would. Pass task="classification" to take them as its '
        'logits, or head="probe" to learn a head on them.',
    )


def class_indices(model: TappedModel, extraction: Extraction) -> Tensor:
    predictions = extraction.predictions
    if model.classes is None or not takes_labels(model):
        return torch.zeros_like(predictions)
    if isinstance(model.probe, NamedProbe):
        return _named_indices(extraction.labels, model.classes)
    if model.probe:
        return extraction.labels.own_indices(model.classes)
    labels = extraction.labels.indices(model.classes)
    if is_zero_shot(model.module):
        _require_same_order(extraction.labels, labels, model.classes)
    require_better_than_chance(labels, predictions, len(model.classes))
    return labels


def _require_same_order(labels: Labels, indices: Tensor, classes: list[str]) -> None:
    """Where a class was reworded, the labels' numbers count, and the user chose the order."""
    place = {canonical(name): at for at, name in enumerate(classes)}
    taken = dict(zip(labels.codes, indices.tolist(), strict=True))
    for label in labels.present():
        index = taken[labels.distinct[label]]
        require(
            place.get(canonical(label), index) == index,
            f"Not every label is one of classes=, so their numbers count, but {str(label)!r} has "
            f"the number of the class {classes[index]!r}. Name the classes as the data does, or "
            "list them in its order.",
        )


def reviewed_labels(model: TappedModel, read: Extraction) -> tuple[list[str], Tensor]:
    """The classes with any that the labels add to a probe, and each row's index into them."""
    labels, classes = read.labels, model.classes or []
    if not labels.present():
        return classes, torch.full_like(read.rows, UNLABELLED)
    require(
        "label" in model.answers,
        f"The rows have labels, such as {str(labels.present()[0])!r}, and this guard has no "
        "classes. Fit it on labelled data, or pass sg.Data(..., labels=False) (--no-labels).",
    )
    if not model.probe:
        return classes, labels.indices(classes)
    known, numbered = set(map(canonical, classes)), all(map(str.isdecimal, classes))
    for label, code in list(labels.distinct.items()):
        if label and not numbered and str(label).isdecimal() and str(label) not in known:
            require(
                isinstance(model.probe, NamedProbe) and int(str(label)) < len(classes),
                f"The label {label} is a number, and the probe's classes have names. Use those.",
            )
            name = Label(None, classes[int(str(label))])
            named = labels.distinct.setdefault(name, len(labels.distinct))
            labels.codes = [named if x == code else x for x in labels.codes]
    classes = classes + [x for x in labels.own_classes(read.rows) if canonical(x) not in known]
    return classes, labels.own_indices(classes)


def completed(data: Reference) -> Reference:
    """Rows without a label take the model's prediction."""
    missing = data.labels == UNLABELLED
    if not missing.any():
        return data
    predicted = data[missing].map(lambda signals: signals.z.argmax(1)).cpu()
    return replace(data, labels=data.labels.masked_scatter(missing, predicted))
