"""Learning from reviewed rows, with what `fit` has retained in place of its data."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from shiftguard.calibration.groups import first_occurrences
from shiftguard.core import Reference
from shiftguard.data import Source
from shiftguard.data.columns import canonical
from shiftguard.data.labels import UNLABELLED
from shiftguard.data.reviews import open_reviewed
from shiftguard.data.reviews.words import NORMAL, OUTLIER, is_slip
from shiftguard.errors import require
from shiftguard.feedback.classes import LEAST_EXAMPLES, OnFirstProbe, taught_probe
from shiftguard.feedback.lessons import learn
from shiftguard.feedback.retained import REVIEWED_ROWS, Kept, Retained
from shiftguard.guard.calibration import scored_rows
from shiftguard.guard.extraction import Extraction, extracted_batches
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.labelling import reviewed_labels, takes_labels
from shiftguard.guard.retaining import Read
from shiftguard.guard.stream import Stream
from shiftguard.models import TappedModel


@dataclass(frozen=True)
class Update:
    """What `Guard.update` was taught.

    Attributes:
        normal: The distinct rows that were reviewed as normal.
        outliers: Those that were confirmed as unknown.
        classes: The classes that were added to the probe.
        forgotten: The earlier reviewed rows that made room.
    """

    normal: int
    outliers: int
    classes: list[str]
    forgotten: int

    def __str__(self) -> str:
        return (
            f"Learnt from {self.normal:,} normal rows and {self.outliers:,} unknown ones."
            + (f" New classes: {', '.join(self.classes)}." if self.classes else "")
            + (f" The oldest {self.forgotten:,} reviewed rows made room." if self.forgotten else "")
        )


def update(
    model: TappedModel, fitted: Fitted, stream: Stream, normal: Any, outliers: Any
) -> tuple[TappedModel, Fitted, Stream, Update]:
    """Nothing that it is given is changed. The drift monitor goes on as it was fitted."""
    require(fitted.detector or model.probe, "This guard has no detector or probe to teach.")
    require(
        fitted.retained,
        "This guard was saved in format 1, which lacks the calibration rows' signals that update "
        "needs. Fit it again; it takes your confirmed unknowns as outliers= (--outliers).",
    )
    assert fitted.retained is not None
    require(normal is not None or outliers is not None, "Pass reviewed rows: normal or outliers.")
    opened = [
        open_reviewed(data, model.modality, model.classes or (), as_outliers)
        for data, as_outliers in ((normal, False), (outliers, True))
        if data is not None
    ]
    sides = [list(filter(None, side)) for side in zip(*opened, strict=True)]
    require(fitted.detector or not sides[1], "This guard has no detector to catch outliers with.")
    fine, odd = _read(model, fitted, sides[0], True), _read(model, fitted, sides[1], False)
    require(len(fine.store) or len(odd.store), "There is no usable reviewed row to learn from.")
    both = [fine.origins[x][0] for x in torch.isin(fine.digests, odd.digests).nonzero()[:, 0]]
    require(
        not both,
        f"These inputs are reviewed both as normal and as unknown: {', '.join(both[:5]):.400}"
        f"{', and more' * (len(both) > 5)}. Choose one.",
    )
    classes, labels = reviewed_labels(model, fine)
    new = [_kept(model, fitted, *side) for side in ((fine, labels), (odd, odd.rows * 0))]
    added = _added(model, classes, new[0])

    retained, forgotten = _joined(fitted.retained, *new)
    fitted = replace(fitted, retained=retained)
    if model.probe and (retained.normal.labels != UNLABELLED).any():
        model, fitted = _with_taught_probe(model, fitted, classes)
    if fitted.threshold:
        fitted = _with_lessons(model, fitted, odd.view(model, odd.rows))
    if added and stream.adapter:  # what it has learnt is of the old classes
        stream, fitted = (
            replace(stream.restarted(), monitor=stream.monitor),
            replace(fitted, stream_name=None),
        )
    return model, fitted, stream, Update(len(new[0]), len(new[1]), added, forgotten)


def _read(model: TappedModel, fitted: Fitted, sources: list[Source], labelled: bool) -> Extraction:
    """By the unadapted model. Only the scores need ragged signals, so those are not stored."""
    needs, size = fitted.needs(model), fitted.batch_size
    read = Extraction()
    for batch in chain.from_iterable(extracted_batches(model, x, needs, size) for x in sources):
        if batch.signals:
            signals = fitted.with_heatmap(batch.signals)
            score = (
                fitted.detector.score(signals) if fitted.detector else signals.features[:, 0] * 0
            )
            extras = {k: x for k, x in signals.extras.items() if isinstance(x, Tensor)}
            batch = replace(batch, signals=replace(signals, extras=extras | {"own": score}))
        read.add(batch, labelled and takes_labels(model))
    read.warn_of_skipped()
    return read


def _kept(model: TappedModel, fitted: Fitted, read: Extraction, labels: Tensor) -> Kept:
    """The last of each input's reviews counts."""
    assert fitted.retained is not None and fitted.space is not None
    if not len(read.store):
        return fitted.retained.normal[read.rows]
    data = read.view(model, read.rows[first_occurrences(read.digests.flip(0)).flip(0)], labels)
    scores = data.map(lambda signals: signals.dense("own")).float().nan_to_num(0)
    return Read(read, labels, [], read.rows[:0]).kept(model, fitted.space, data, scores)


def _added(model: TappedModel, classes: list[str], rows: Kept) -> list[str]:
    known = model.classes or []
    for at, name in enumerate(classes[len(known) :], len(known)):
        count = int((rows.labels == at).sum())
        require(
            canonical(name) not in (*NORMAL, *OUTLIER),
            f"The label {name!r} is a review, and would become a class. Name its column review, or "
            "pass the unknown rows as outliers= (--outliers) and the others without this label.",
        )
        if count and known:  # a slip of the pen, if the guard takes the rows for that class too
            meant = known[int(rows.predicted[rows.labels == at].mode().values)]
            require(
                not is_slip(canonical(name), canonical(meant)),
                f"The label {name!r} is no class. Did you mean {meant!r}? If it is a new one, give "
                "it a name that differs more.",
            )
        close = get_close_matches(canonical(name), list(map(canonical, known)), 1, 0.8)
        require(
            count >= LEAST_EXAMPLES,
            f"The label {name!r} is no class yet, and has {count} distinct rows. A new class takes "
            f"{LEAST_EXAMPLES}, and is learnt well from 10. Add rows, or leave the label out."
            + (f" Did you mean {close[0]!r}?" if close else ""),
        )
    return classes[len(known) :]


def _joined(old: Retained, normal: Kept, outliers: Kept) -> tuple[Retained, int]:
    """A row's new review replaces its earlier one, but for a label that it does not repeat."""
    earlier = dict(zip(old.normal.digests.tolist(), old.normal.labels.tolist(), strict=True))
    labels = torch.tensor([earlier.get(x, UNLABELLED) for x in normal.digests.tolist()]).long()
    normal = replace(normal, labels=normal.labels.where(normal.labels != UNLABELLED, labels))
    again = torch.cat([normal.digests, outliers.digests])
    stay, stay_out = (~torch.isin(x.digests, again) for x in (old.normal, old.outliers))
    settled = old.normal.digests[old.settled]
    normal, outliers = old.normal[stay] + normal, old.outliers[stay_out] + outliers
    rows = len(normal) + len(outliers)
    normal, outliers = (x[x.latest(REVIEWED_ROWS)] for x in (normal, outliers))
    new = replace(
        old, normal=normal, outliers=outliers, settled=torch.isin(normal.digests, settled)
    )
    return new, rows - len(normal) - len(outliers)


def _with_taught_probe(
    model: TappedModel, fitted: Fitted, classes: list[str]
) -> tuple[TappedModel, Fitted]:
    retained, space = fitted.retained, fitted.space
    assert retained and retained.first_probe and space and model.probe
    first, reviewed = retained.first_probe, retained.normal[retained.normal.labels != UNLABELLED]
    features = retained.fitting.features(space), reviewed.features(space)
    probe = taught_probe(first, *features, reviewed.labels, len(classes))

    def answered(rows: Kept) -> Kept:
        return replace(rows, predicted=probe(rows.features(space).to(probe.weight)).argmax(1))

    calibration = retained.calibration and answered(retained.calibration)
    retained = replace(retained, normal=answered(retained.normal), calibration=calibration)
    first, probe = (replace(x).to(model.device) for x in (first, probe))
    detector, drift_detector = (
        x and OnFirstProbe.of(x, first, probe) for x in (fitted.detector, fitted.drift_detector)
    )
    fitted = replace(fitted, retained=retained, detector=detector, drift_detector=drift_detector)
    return model.with_probe(probe, classes), fitted


def _with_lessons(model: TappedModel, fitted: Fitted, outliers: Reference) -> Fitted:
    """The threshold comes from the calibration rows alone, scored again with the lessons."""
    assert fitted.retained is not None and fitted.threshold is not None
    frequent = fitted.threshold.frequent
    fitted = replace(fitted, lessons=learn(fitted.retained).to(model.device))
    threshold = scored_rows(model, fitted).threshold(fitted.promise)
    threshold.frequent = frequent
    if frequent and len(outliers):  # a frequent input is never flagged, unless it is confirmed
        features = outliers.map(lambda signals: signals.features)
        normal = torch.cdist(frequent.centres, features).amin(1) > 2 * frequent.radii
        threshold.frequent = frequent[normal] if normal.any() else None
    return replace(fitted, threshold=threshold)
