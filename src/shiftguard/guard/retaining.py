"""What `fit` and `calibrate` keep of their rows for `review` and `update`."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shiftguard.core import Reference, Signals
from shiftguard.data import Source
from shiftguard.data.labels import UNLABELLED
from shiftguard.feedback.accuracy import Accuracy
from shiftguard.feedback.estimate import AccuracyEstimator
from shiftguard.feedback.references import References
from shiftguard.feedback.retained import FITTING_ROWS, Kept, Retained
from shiftguard.feedback.space import Space
from shiftguard.feedback.spots import Spots
from shiftguard.guard.extraction import Extraction
from shiftguard.guard.fitted import Fitted
from shiftguard.models import TappedModel

_SPACE_ROWS = 500
_SPOT_ROWS = 24
_ESTIMATOR_ROWS = 1000


@dataclass(frozen=True)
class Read:
    """Every row that was read, by its position in the store."""

    extraction: Extraction
    labels: Tensor  # the user's own, or UNLABELLED
    sources: list[Source]  # held-out data first
    train: Tensor

    def kept(self, model: TappedModel, space: Space, data: Reference, scores: Any = None) -> Kept:
        parts = [Kept.columns(space, x, model.probe is not None) for x, _ in data.chunks()]
        points, features, predicted, spots = map(torch.cat, zip(*parts, strict=True))
        scores = torch.zeros(len(data)) if scores is None else scores.cpu().clone()
        digests = self.extraction.digests[data.rows]
        return Kept(points, features, predicted, spots, data.labels.clone(), digests, scores)

    def references(self, data: Reference) -> References:
        names, marks = zip(
            *map(self.extraction.origins.__getitem__, data.rows.tolist()), strict=True
        )
        in_train = torch.isin(data.rows, self.train).tolist()
        named = [
            f"train:{x}" if more and x.isdigit() else x
            for x, more in zip(names, in_train, strict=True)
        ]
        return References.of(named, marks, self.sources)


def retaining(model: TappedModel, fitted: Fitted, fitting: Reference, read: Read) -> Fitted:
    """With a sample of the fitting rows."""
    needs, sample = fitted.needs(model), fitting.sample(FITTING_ROWS)
    # The store also has extras that the detector wished for, and then did without.
    inputs = model.modality.prepare([read.extraction.first_item])[0] if needs else None
    gathered = model(inputs, needs).extras if inputs else {}

    def dense(signals: Signals) -> Signals:
        extras = {x: signals.extras.get(x) for x in gathered}
        vectors = {k: x for k, x in extras.items() if isinstance(x, Tensor) and x.ndim == 2}
        return Signals(signals.features, None, vectors)

    some = [dense(signals) for signals, _ in sample.sample(_SPACE_ROWS).chunks()]
    space = Space.fit(Signals.concatenate(some))
    if fitted.detector and fitted.detector.has_heatmap:
        assert fitted.rows is not None
        rows = read.extraction.rows[
            ~torch.isin(read.extraction.digests, fitted.rows.fitted_digests)
        ]
        unseen = read.extraction.view(model, rows).sample(_SPOT_ROWS)
        space.spots = Spots.of(unseen.map(fitted.detector.heatmap))
    kept, none = read.kept(model, space, sample), torch.zeros(0, dtype=torch.int64)
    probe = model.probe and replace(model.probe).cpu()
    retained = Retained(kept, read.references(sample), kept[none], kept[none], none > 0, probe)
    return replace(fitted, space=space, retained=retained)


def with_accuracy(fitted: Fitted, data: Reference, read: Read, flagged: Tensor | None) -> Fitted:
    """On those of a classifier's calibration rows that have a label, if any has."""
    labels = read.labels[data.rows]
    if not (labelled := labels != UNLABELLED).any():
        return fitted
    right = data.map(lambda signals: signals.z.argmax(1)).cpu() == labels
    accuracy = Accuracy.measured(right, flagged, labelled.long())
    sample = data[labelled].sample(_ESTIMATOR_ROWS)
    order, held_out = sample.shuffled(), ~torch.isin(read.extraction.rows, read.train)
    counts = read.labels[held_out & (read.labels != UNLABELLED)].bincount(minlength=data.classes)
    logits = sample.map(lambda signals: signals.z).cpu()[order]
    estimator = AccuracyEstimator.fit(logits, sample.labels[order], accuracy.overall or 0, counts)
    return replace(fitted, accuracy=accuracy, estimator=estimator)
