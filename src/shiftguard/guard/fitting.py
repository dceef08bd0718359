"""The one way from the user's data to fitted parts, for `fit`, `compare`, `stress` and ranks."""

import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, islice
from typing import Self

import torch
from torch import Tensor

from shiftguard.adapters import Adapter, Normal
from shiftguard.calibration.groups import first_occurrences
from shiftguard.calibration.threshold import Promise
from shiftguard.core import Reference, progress
from shiftguard.core.reference import Classless
from shiftguard.data import Source
from shiftguard.data.labels import UNLABELLED
from shiftguard.data.spool import Spool
from shiftguard.detectors import AutoDetector, Detector
from shiftguard.detectors.with_outliers import with_outliers
from shiftguard.drift.projection import DriftProjection
from shiftguard.errors import require
from shiftguard.guard.calibration import CalibrationSet, measure
from shiftguard.guard.extraction import (
    Extraction,
    extracted_batches,
    prepared_batches,
)
from shiftguard.guard.fitted import Fitted, RowCounts
from shiftguard.guard.inspecting import inspect, warn_of_odd_parts
from shiftguard.guard.labelling import (
    class_indices,
    completed,
    probe_labels,
    takes_labels,
    with_probe,
)
from shiftguard.guard.quantising import in_int8
from shiftguard.guard.retaining import Read, retaining
from shiftguard.guard.settling import settled
from shiftguard.guard.splitting import Split, split
from shiftguard.models import Need, TappedModel
from shiftguard.models.patches import Patches

_SMALL_CORPUS = 10_000_000  # characters, whose token states take some 5 GB of disk


@dataclass(frozen=True)
class Job:
    """The user's data, and what the methods want of it."""

    held_out: Source
    train: Source | None = None
    outliers: Source | None = None
    promise: Promise | None = None  # None where no threshold is to be set
    batch_size: int = 64
    needs: Collection[Need] = ()
    wishes: Collection[Need] = ()  # gathered while the corpus is small and has no classes
    adapters: Sequence[Adapter] = ()
    checked: Sequence[Detector | Adapter] = ()  # an unsound one ends the job as early as it can
    tested: bool = False  # some held-out rows are left for measuring the threshold

    @classmethod
    def of(
        cls, model: TappedModel, blank: Fitted, adapter: Adapter | None, data: list[Source | None]
    ) -> Self:
        """A guard's, on its held-out data, its training data and its outliers."""
        (held_out, train, outliers), detector = data, blank.detector
        assert held_out is not None
        return cls(
            held_out,
            train,
            outliers,
            blank.promise if detector else None,
            blank.batch_size,
            blank.needs(model),
            detector.wishes(model) if detector else (),
            [adapter] if adapter else [],
            [method for method in (detector, adapter) if method],
        )


@dataclass(frozen=True)
class Rows:
    """The data as the model sees it, split into rows for fitting and rows for the threshold."""

    model: TappedModel  # with its probe, if one was learnt
    fitting: Reference
    calibration: CalibrationSet
    test: tuple[Reference, Tensor]  # with how often each row came
    counts: RowCounts
    digests: Tensor  # of every row that was read
    held_out: Spool  # some rows, for the adapters that run the model on them
    needs: Collection[Need]  # the job's, as the model and the data have settled them


def read_rows(model: TappedModel, job: Job) -> Rows:
    if job.held_out.size is not None:
        _require_enough(job, job.held_out.size)
    model, job, classless = set_up(model.for_fitting(), job)
    # What is pooled is small. But most adapters would need a second pass for it.
    one_pass = all(adapter.follows_drift for adapter in job.adapters)
    pooled = [wish for wish in job.wishes if wish.pooled_layers() and one_pass]
    needs = dict.fromkeys((*job.needs, *pooled, *model.encoder_needs))
    wishes = [wish for wish in job.wishes if not wish.pooled_layers()]
    job = replace(job, needs=needs, wishes=wishes)
    if model.precision == "int8":
        job = replace(job, wishes=[wish for wish in wishes if wish.portable])
        model, normal = in_int8(model, job.held_out, [*job.needs, *job.wishes])
        job = replace(job, held_out=normal)
    extraction, (held_out, train, outliers), spools, for_adapters = _extract(model, job)

    digests = extraction.digests
    unique = first_occurrences(digests)
    lost = f" once duplicates and {extraction.skipped} unusable rows are left out"
    lost += f" (first: {extraction.first_error})" if extraction.first_error else ""
    _require_enough(job, int(unique[held_out].sum()), lost)
    require(
        not len(outliers) or unique[outliers].any(),
        "Every usable row of outliers is also among the normal rows (held_out or train). Take them "
        "out of the normal data, or pass other outliers.",
    )
    outliers = outliers[unique[outliers]]
    require(job.outliers is None or len(outliers), f"outliers has no rows{lost}.")

    if job.promise or any(adapter.follows_drift for adapter in job.adapters):
        rows = split(model, extraction, held_out, train, job.promise, job.tested)
    else:
        rows = Split.all_for_fitting(torch.cat([held_out[unique[held_out]], train[unique[train]]]))
    require(len(rows.fitting), f"No rows remain for fitting{lost}. Add data.")

    if model.logit_task is None:
        classes, labels = probe_labels(model, extraction, rows.fitting)
        model = with_probe(model, extraction.view(model, rows.fitting, labels), classes)
    _check(model, job.checked)
    if model.probe and any(need.uses_logits for need in job.needs):
        extraction.store = _extract_again(model, job, spools).store
    labels = class_indices(model, extraction)
    given = labels if extraction.labels.present() else torch.full_like(labels, UNLABELLED)
    extraction.warn_of_skipped()
    if takes_labels(model) and not extraction.labels.present() and job.held_out.label_hint:
        warnings.warn(job.held_out.label_hint, stacklevel=3)

    def view(rows: Tensor) -> Reference:
        data = completed(extraction.view(model, rows, labels))
        return replace(data, held_out=~torch.isin(data.rows, train), classless=classless)

    calibration, frequent, test = rows.calibration, rows.frequent, rows.test
    used = len(rows.fitting) + len(calibration.rows) + len(test.rows) + len(outliers)
    return Rows(
        model,
        replace(view(rows.fitting), outliers=view(outliers) if len(outliers) else None),
        CalibrationSet(
            view(calibration.rows),
            calibration,
            view(frequent.rows),
            frequent,
            digests[: len(held_out) + len(train)],
            model,
            Read(extraction, given, [x for x in (job.held_out, job.train) if x], train),
        ),
        (view(test.rows), test.copies),
        RowCounts(
            len(rows.fitting),
            len(calibration.rows),
            len(outliers),
            len(digests) - used,
            extraction.skipped,
            digests[torch.cat([rows.fitting, outliers])],
            len(calibration),
            len(frequent.shares),
        ),
        digests,
        for_adapters,
        job.needs,
    )


def fit_parts(rows: Rows, blank: Fitted, adapter: Adapter | None, retain: bool = False) -> Fitted:
    """Fits `blank`'s detector, the threshold, the monitor's reference and the adapter.

    With `retain`, it keeps what `review` and `update` need.
    """
    fitted, scores = replace(blank, rows=rows.counts), None
    if fitted.detector:
        with progress.task(f"Fitting {fitted.detector.name}"):
            fitted.detector.fit(rows.fitting)
            fitted.detector = with_outliers(fitted.detector, rows.fitting)
    follows_drift = adapter is not None and adapter.follows_drift
    if follows_drift and not isinstance(fitted.detector, AutoDetector):
        fitted.drift_detector = AutoDetector().fit(rows.fitting)
    if retain and (fitted.detector or follows_drift or rows.model.probe):
        fitted = retaining(rows.model, fitted, rows.fitting, rows.calibration.read)
    if (fitted.detector or follows_drift) and len(rows.calibration.data):
        fitted.projection = rows.fitting.shared(DriftProjection.fit)
        fitted = rows.calibration.calibrated(fitted, partial(measure, fitted))
        scores = rows.calibration.data.map(fitted.watcher.score) if follows_drift else None
        warn_of_odd_parts(fitted)
    if adapter:
        batches = prepared_batches(rows.model, rows.held_out.source(), fitted.batch_size)
        wanted = islice(batches, math.ceil(adapter.input_rows / fitted.batch_size))
        with progress.task("Fitting the adapter"):
            adapter.fit(Normal(rows.fitting, (x.inputs for x in wanted if x.inputs), scores))
    return fitted


def set_up(model: TappedModel, job: Job) -> tuple[TappedModel, Job, Classless | None]:
    """The model and the job, as the first normal rows settle the modality and the needs."""
    wished = () if job.adapters else job.wishes  # who adapts a model has classes for it
    found = inspect(model, [job.held_out, job.train], job.needs, wished, job.batch_size)
    model, (normal, more) = settled(found.model, found.sources, found.needs)
    wishes = [wish for wish in job.wishes if not isinstance(wish, Patches)]
    job = replace(
        job, held_out=normal or job.held_out, train=more, needs=found.needs, wishes=wishes
    )
    return model, job, found.classless


def _extract(model: TappedModel, job: Job) -> tuple[Extraction, list[Tensor], list[Spool], Spool]:
    """The only pass over the user's data.

    Also gives each source's positions, and its kept rows, and the rows for the adapters.
    """
    extraction, positions, spools = Extraction(), [], []
    sources = (job.held_out, job.train, job.outliers)
    finite = all(x.size is not None and not x.ready for x in filter(None, sources))
    needs, size = [*job.needs, *(job.wishes if finite else ())], 0
    wanted, for_adapters = max((x.input_rows for x in job.adapters), default=0), Spool("held_out")
    for role, source in enumerate(sources):
        start, spool = len(extraction.store), Spool(source.name if source else "")
        for extracted in (
            extracted_batches(model, source, needs, _size(model, job)) if source else ()
        ):
            first = not extraction.store
            extraction.add(extracted, labelled=role < 2 and takes_labels(model))
            if first and model.logit_task:
                _check(model, job.checked)
            if first and model.logit_task and model.classes:
                extraction.labels.indices(model.classes)
            if len(needs) > len(job.needs) and isinstance(extracted.batch.items, Sequence):
                size += sum(map(model.modality.size, extracted.batch.items))
            if size > _SMALL_CORPUS or len(extraction.labels.distinct.keys() - {None}) > 1:
                needs[:] = job.needs
            usable = [not error for error in extracted.errors]
            if not model.logit_task and any(need.uses_logits for need in job.needs):
                spool.extend(compress(extracted.batch.rows(), usable))
            if role == 0 and len(for_adapters) < wanted:
                # Evenly spaced, since data is often sorted by class.
                total = max(job.held_out.size or 0, wanted)
                places = enumerate(usable, len(extraction.store) + extraction.skipped - len(usable))
                chosen = (fine and at * wanted % total < wanted for at, fine in places)
                for_adapters.extend(compress(extracted.batch.rows(), chosen))
        positions.append(torch.arange(start, len(extraction.store)))
        spools.append(spool)
    return extraction, positions, spools, for_adapters


def _extract_again(model: TappedModel, job: Job, spools: list[Spool]) -> Extraction:
    """Gradients of the logits can be taken only once the probe is there."""
    passes = (extracted_batches(model, x.source(), job.needs, _size(model, job)) for x in spools)
    again = Extraction.of(chain.from_iterable(passes))
    require(not again.skipped, f"The probe's output is not finite for {again.first_error}.")
    return again


def _size(model: TappedModel, job: Job) -> int:
    return max(job.batch_size, model.modality.batch_size)


def _check(model: TappedModel, methods: Sequence[Detector | Adapter]) -> None:
    for method in methods:
        method.check(model) if isinstance(method, Detector) else method.attach(model)


def _require_enough(job: Job, rows: int, detail: str = "") -> None:
    require(job.promise or rows, f"held_out has no rows{detail}. Pass some normal data.")
    if job.promise:
        needed = job.promise.rows_needed
        total = needed if job.train else 2 * needed
        require(
            rows >= total,
            f"held_out has {rows} rows{detail}, and needs {total}: promising {job.promise} "
            f"takes {needed} calibration rows"
            + ("" if job.train else ", and as many fit the detector")
            + ". Add data, raise false_alarms or lower certainty.",
        )
