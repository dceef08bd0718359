"""What a shift does to a model's features: the diagnostics of NEO (arXiv 2510.05635) and NCTTA
(arXiv 2512.10421). Features are [rows, width], and `weight` is the head's, [classes, width]."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.adapters._shared.terms import class_vectors
from shiftguard.core import Head, plain_tensors
from shiftguard.data import open_data
from shiftguard.data.labels import UNLABELLED
from shiftguard.errors import UnsoundError, require
from shiftguard.evaluation.accuracy import accuracy
from shiftguard.guard.extraction import Extraction, extracted_batches
from shiftguard.models.loading import ModelLike, load_model


class Features(NamedTuple):
    """Labelled rows as a model's head sees them, with that head.

    Args:
        features: [rows, width], the head's input.
        labels: [rows], indices into the head's classes.
        weight: [classes, width], the head's. None if it is not linear.
        bias: [classes], the head's. None if it is not linear.
    """

    features: Tensor
    labels: Tensor
    weight: Tensor | None
    bias: Tensor | None


def features_of(model: ModelLike, data: Any, **options: Any) -> Features:
    """Runs the unadapted model over labelled data.

    Args:
        model: A hub name, a model folder or an `nn.Module`. It is never modified.
        data: In-distribution or shifted data, labelled with the model's classes.
        **options: Those of `Guard` that describe a model, such as `preprocess` and `device`.

    Returns:
        The features of every labelled, usable row, in the data's order and on the CPU.

    Raises:
        ShiftguardError: The model is no classifier, or no usable row has one of its labels.
    """
    tapped = load_model(model, **options)
    source = open_data(data, tapped.modality, tapped.classes)
    with plain_tensors():
        batches = extracted_batches(tapped, source, (), tapped.modality.batch_size)
        extraction = Extraction.of(batches, labelled=True)
    require(extraction.labels.present(), f"There are no usable, labelled rows in {source.name}.")
    tapped.softmax_classes("This diagnostic")
    labels = extraction.labels.indices(tapped.classes or ())
    labelled = labels != UNLABELLED
    chunks = extraction.store.chunks(extraction.rows[labelled])
    features = torch.cat([x.features for x in chunks])
    return Features(features, labels[labelled], *head_copy(tapped.head))


def head_copy(head: Head | None) -> tuple[Tensor | None, Tensor | None]:
    """The weight and the bias, which further training of the model then leaves alone."""
    if head is None:
        return None, None
    return class_vectors(head).to("cpu", copy=True), head.bias.to("cpu", copy=True)


class Likeness(NamedTuple):
    """Of corrected features a to the clean ones h."""

    cosine: float  # the mean of cos(a, h)
    norm_gap: float  # the mean of |‖a‖ − ‖h‖|


@dataclass(frozen=True)
class Decomposition:
    """A shift in three parts: shifted = clean + a global move + the class's move + a residual.

    Args:
        shares: Of the mean squared shift, for "global", "class" and "residual".
        likeness: The mean `cosine` and `norm_gap` to the clean features after taking off "nothing",
            the "global" move, the "class" move too, or the shifted "centroid", as NEO does.
    """

    shares: dict[str, float]
    likeness: dict[str, Likeness]


def decompose(clean: Tensor, shifted: Tensor, labels: Tensor) -> Decomposition:
    """Splits a shift into what is common to all rows, common to a class, or neither.

    Args:
        clean: [rows, width], the features of in-distribution inputs.
        shifted: [rows, width], those of the same inputs under the shift.
        labels: [rows], their classes.

    Returns:
        The share of each part, and how much of the shift each correction undoes.

    Raises:
        ShiftguardError: There are no rows, or the shapes do not match.
    """
    clean, shifted = _paired(clean, shifted)
    _require_labels(clean, labels)
    moves = shifted - clean
    overall = moves.mean(0).expand_as(moves)
    _, index, counts = labels.to(moves.device).unique(return_inverse=True, return_counts=True)
    sums = moves.new_zeros(len(counts), moves.shape[1]).index_add_(0, index, moves - overall)
    by_class = (sums / counts[:, None])[index]
    parts = {"global": overall, "class": by_class, "residual": moves - overall - by_class}
    total = moves.square().sum().clamp_min(torch.finfo(moves.dtype).tiny)
    corrected = {
        "nothing": shifted,
        "global": shifted - overall,
        "class": shifted - overall - by_class,
        "centroid": shifted - shifted.mean(0),  # what NEO does, with no clean data
    }
    return Decomposition(
        {name: float(part.square().sum() / total) for name, part in parts.items()},
        {
            name: Likeness(
                float(F.cosine_similarity(features, clean).mean()),
                float((features.norm(dim=1) - clean.norm(dim=1)).abs().mean()),
            )
            for name, features in corrected.items()
        },
    )


def concentration(clean: Tensor, shifted: Tensor) -> Tensor:
    """Tells whether a shift moves every row along the same few dimensions.

    Args:
        clean: [rows, width], the features of in-distribution inputs.
        shifted: [rows, width], those of the same inputs under the shift.

    Returns:
        [width]: entry n is the share of rows whose largest move is in the top n + 1 dimensions.

    Raises:
        ShiftguardError: There are no rows, or the shapes do not match.
    """
    clean, shifted = _paired(clean, shifted)
    counts = (shifted - clean).abs().argmax(1).bincount(minlength=clean.shape[1])
    return counts.sort(descending=True).values.cumsum(0).double() / len(clean)


def centroid_similarity(shifts: Iterable[Features]) -> Tensor:
    """Tells which shifts move the features alike.

    Args:
        shifts: One model's features under each shift.

    Returns:
        [shifts, shifts]: the cosines between the shifts' mean features.
    """
    centroids = F.normalize(_centroids(shifts), dim=1)
    return centroids @ centroids.T


def centroid_reuse(shifts: Collection[Features]) -> Tensor:
    """Tells whether a centre learnt under one shift serves under another.

    Args:
        shifts: One model's features under each shift.

    Returns:
        [shifts, shifts]: the accuracy on the column's shift, re-centred by the row's centroid.

    Raises:
        UnsoundError: The head is not linear.
    """
    centroids, columns = _centroids(shifts), []
    for features, labels, *head in shifts:
        weight, bias = _linear(*head)
        logits, moves = F.linear(features.double(), weight, bias), centroids @ weight.T
        columns.append([accuracy((logits - move).argmax(1) == labels) for move in moves])
    return torch.tensor(columns, dtype=torch.float64).T


@dataclass(frozen=True)
class Alignment:
    """Feature-classifier alignment distances ‖h/‖h‖ − w/‖w‖‖, from 0 to 2; √2 is orthogonal.

    Args:
        true: [rows], G-FCA: to the weights of the row's class.
        predicted: [rows], P-FCA: to those of the predicted class.
        correct: [rows], whether these are one class.
    """

    true: Tensor
    predicted: Tensor
    correct: Tensor

    def groups(self) -> dict[str, Tensor]:
        """Splits the distances as the paper plots them. The two of a correct row are one.

        Returns:
            Those of "correct", "wrong, true class" and "wrong, predicted class".
        """
        return {
            "correct": self.true[self.correct],
            "wrong, true class": self.true[~self.correct],
            "wrong, predicted class": self.predicted[~self.correct],
        }


def alignment(
    features: Tensor, labels: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Alignment:
    """Measures how far features lie from the head's class vectors. It takes `*features_of(...)`.

    Args:
        features: [rows, width], the head's input.
        labels: [rows], indices into the head's classes.
        weight: [classes, width], the head's.
        bias: [classes], the head's.

    Returns:
        Each row's distances to its true and to its predicted class.

    Raises:
        ShiftguardError: There is not one label for each row, or a label is no class of the head.
        UnsoundError: The head is not linear.
    """
    features, (weight, bias) = features.detach().double(), _linear(weight, bias)
    _require_labels(features, labels)
    require(
        labels.min() >= 0 and labels.max() < len(weight),
        f"Labels must be indices into the head's {len(weight)} classes. Leave out the other rows.",
    )
    labels, predicted = labels.to(features.device), F.linear(features, weight, bias).argmax(1)
    rows, classes = F.normalize(features, dim=1), F.normalize(weight, dim=1)
    true, guessed = ((rows - classes[x]).norm(dim=1) for x in (labels, predicted))
    return Alignment(true, guessed, predicted == labels)


def _linear(weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    if weight is None or bias is None:
        raise UnsoundError(
            "This diagnostic needs the weights of a linear head, and no single linear layer gives "
            "this model's logits. decompose, concentration and centroid_similarity need none."
        )
    return weight.detach().double(), bias.detach().double()


def _centroids(shifts: Iterable[Features]) -> Tensor:
    return torch.stack([shift.features.detach().double().mean(0) for shift in shifts])


def _paired(clean: Tensor, shifted: Tensor) -> tuple[Tensor, Tensor]:
    require(
        clean.ndim == 2 and len(clean) and clean.shape == shifted.shape,
        f"The features have the shapes {tuple(clean.shape)} and {tuple(shifted.shape)}. Pass "
        "[rows, width] of the same inputs, before and after the shift.",
    )
    return clean.detach().double(), shifted.detach().double()


def _require_labels(features: Tensor, labels: Tensor) -> None:
    require(
        len(features) and labels.shape == features.shape[:1],
        f"There are {len(features)} rows and labels of shape {tuple(labels.shape)}. "
        "Give one label a row.",
    )
