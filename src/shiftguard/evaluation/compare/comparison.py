"""Which detector suits this model? All of them, from one pass over the user's own data."""

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shiftguard.calibration.threshold import Promise
from shiftguard.core import plain_tensors, progress
from shiftguard.core.signals import ENCODER
from shiftguard.data import Data, Source, open_data
from shiftguard.detectors import AutoDetector, Detector, Reference, registry
from shiftguard.detectors.negatives import require_read
from shiftguard.detectors.with_encoder import with_encoder
from shiftguard.detectors.with_outliers import with_outliers
from shiftguard.errors import UnsoundError, require
from shiftguard.evaluation.compare.ranking import Comparison, Standing
from shiftguard.evaluation.metrics import evaluate, share
from shiftguard.guard.extraction import Extraction, extracted_batches
from shiftguard.guard.fitting import Job, Rows, read_rows
from shiftguard.models import Need, TappedModel, load_model
from shiftguard.models.loading import ModelLike

_COLUMN_KEYS = {"text", "image", "input_ids", "pixel_values"}
_UNAIDED = "auto without the encoder"


def compare(
    model: ModelLike,
    held_out: Any,
    unknown: Any,
    *,
    known: Any = None,
    train: Any = None,
    outliers: Any = None,
    detectors: str | Detector | Iterable[str | Detector] | None = None,
    extra_passes: bool = False,
    false_alarms: float = 0.05,
    certainty: float = 0.9,
    batch_size: int | None = None,
    **model_options: Any,
) -> Comparison:
    """Fits out-of-distribution detectors as `Guard.fit` would, and ranks them by AUROC.

    Args:
        model: A hub name, a model folder or an `nn.Module`. It runs once on each input.
        held_out: In-distribution data that the model was not trained on.
        unknown: Out-of-distribution inputs, or a dict of such sets by name.
        known: In-distribution inputs to measure on. Without them, a quarter of `held_out` is
            set aside, which neither a detector nor a threshold sees.
        train: More in-distribution data, for the probe and the detectors' statistics only.
        outliers: Examples of out-of-distribution inputs, to fit with.
        detectors: Names or configured detectors. By default, all that need one pass.
        extra_passes: Adds those that run the model again, and AP-OOD and PatchCore for images.
        false_alarms: The share of in-distribution inputs that a threshold may flag.
        certainty: The probability, over the calibration sample, that this share holds.
        batch_size: Rows at a time.
        **model_options: `encoder`, `head`, `preprocess`, `classes`, `device` and the like, as for
            `Guard`. Every detector uses the encoder, and by default `auto` runs without it too.

    Returns:
        The ranking, with the reason for each detector that is unsound for this model.

    Raises:
        ShiftguardError: The data is unreadable, or too small for the promise.
    """
    promise = Promise(false_alarms, certainty)
    listed = [detectors] if isinstance(detectors, str | Detector) else detectors
    candidates = {str(x): x for x in map(registry.create, listed or registry.names())}
    require_read(model_options.get("negatives"), candidates.values())
    tapped = load_model(model, **model_options)
    if not (listed or extra_passes):
        candidates = {name: x for name, x in candidates.items() if _is_cheap(x, tapped)}
    if tapped.encoder:
        candidates = {name: with_encoder(x) for name, x in candidates.items()}
        candidates |= {} if listed else {_UNAIDED: AutoDetector()}
    batch_size = batch_size or tapped.modality.batch_size

    def read(given: Any) -> Source | None:
        return None if given is None else open_data(given, tapped.modality, tapped.classes)

    named = isinstance(unknown, Mapping) and all(
        name not in _COLUMN_KEYS or isinstance(x, Data | str | Path) for name, x in unknown.items()
    )
    sets = unknown if named else {"unknown": unknown}
    require(sets, "compare needs unknown inputs to measure on.")
    unknown_sources = {str(name): open_data(x, tapped.modality) for name, x in sets.items()}
    known_source = read(known)
    needs: dict[Need, None] = dict.fromkeys(tapped.encoder_needs)
    for detector in candidates.values():
        with suppress(UnsoundError):  # it is raised again, and listed, below
            needs |= dict.fromkeys((*detector.needs(tapped), *detector.wishes(tapped)))

    with plain_tensors():
        normal = open_data(held_out, tapped.modality, tapped.classes)
        job = Job(normal, read(train), read(outliers), promise, batch_size, needs)
        data = read_rows(tapped, replace(job, tested=known is None))
        needs = dict.fromkeys(data.needs)
        others = (_test_rows(data, x, needs, batch_size) for x in unknown_sources.values())
        trial = _Trial(
            data,
            promise,
            _test_rows(data, known_source, needs, batch_size) if known_source else None,
            {name: rows for name, (rows, _) in zip(unknown_sources, others, strict=True)},
        )
        standings, refused = [], {}
        with progress.task("Fitting detectors", len(candidates)) as advance:
            for name, detector in candidates.items():
                try:
                    standings.append(trial.standing(name, detector))
                except UnsoundError as refusal:
                    refused[name] = str(refusal)
                advance(1)
    standings.sort(key=lambda standing: -standing.metrics["auroc"].value)
    title = f"{tapped.title} with {tapped.encoder.title}" if tapped.encoder else tapped.title
    return Comparison(title, promise, standings, refused)


def _is_cheap(detector: Detector, model: TappedModel) -> bool:
    """An image has hundreds of tokens, which these two would have to store and learn from."""
    costly = {"ap-ood": not model.modality.few_tokens, "patchcore": True}
    return not (detector.extra_passes or costly.get(detector.name))


def _without_encoder(data: Reference) -> Reference:
    outliers = data.outliers and _without_encoder(data.outliers)
    return replace(data, store=data.store.without(ENCODER), outliers=outliers)


def _test_rows(
    rows: Rows, source: Source, needs: Collection[Need], batch_size: int
) -> tuple[Reference, Tensor]:
    """The usable rows of a source that no detector was fitted on, and which set no threshold."""
    read = Extraction.of(extracted_batches(rows.model, source, needs, batch_size))
    frequent = torch.isin(read.digests, rows.digests[rows.calibration.frequent.rows])
    new = read.rows[frequent | ~torch.isin(read.digests, rows.counts.fitted_digests)]
    require(len(new), f"{source.name} has no usable rows beside those that were fitted on.")
    calibrating = torch.isin(read.digests[new], rows.digests[rows.calibration.data.rows])
    return read.view(rows.model, new), ~calibrating


@dataclass(frozen=True)
class _Trial:
    data: Rows
    promise: Promise
    known: tuple[Reference, Tensor] | None
    unknown: dict[str, Reference]

    def standing(self, name: str, detector: Detector) -> Standing:
        model, calibration = self.data.model, self.data.calibration
        detector.needs(model)  # it may refuse the model too
        detector.check(model)
        fitting = _without_encoder(self.data.fitting) if name == _UNAIDED else self.data.fitting
        start = time.perf_counter()
        detector.fit(fitting)
        detector = with_outliers(detector, fitting)
        fit_seconds, score_seconds, rows = time.perf_counter() - start, 0.0, 0

        def score(data: Reference) -> Tensor:
            nonlocal score_seconds, rows
            scores = []
            for signals, _ in data.chunks():
                start = time.perf_counter()
                scores.append(detector.score(signals).cpu())
                score_seconds += time.perf_counter() - start
                rows += len(signals)
            return torch.cat(scores)

        def flags(data: Reference, scores: Tensor) -> Tensor:
            parts = iter(scores.to(model.device).split([len(x) for x, _ in data.chunks()]))
            return data.map(lambda signals: threshold(next(parts), signals)[1]).cpu().double()

        known = score(calibration.data)
        threshold = calibration.threshold(known.to(model.device), self.promise)
        test, counts = self.known or self.data.test
        false_alarms = None
        if len(test):
            scores = score(test)
            if counts.any():
                false_alarms = float((flags(test, scores) * counts).sum() / counts.sum())
            # The ranking needs no threshold, so without `known` it has the calibration rows too.
            known = scores if self.known else torch.cat([known, scores])
        unknown = {name: score(data) for name, data in self.unknown.items()}
        caught = {
            name: share(int(flags(self.unknown[name], x).sum()), len(x))
            for name, x in unknown.items()
        }
        return Standing(
            detector=name,
            metrics=evaluate(known, *unknown.values()),
            caught=sum(x.value for x in caught.values()) / len(caught),
            false_alarms=false_alarms,
            fit_seconds=fit_seconds,
            ms_per_row=1000 * (score_seconds / rows + _seconds_to_gather(model, detector)),
            known_scores=known,
            unknown_scores=unknown,
            caught_by_set=caught,
        )


def _seconds_to_gather(model: TappedModel, detector: Detector) -> float:
    """What a detector adds to the model's time for one row."""
    example, needs = model.example, detector.needs(model)
    if not needs or example is None:
        return 0.0

    def seconds(needs: Collection[Need]) -> float:
        start = time.perf_counter()
        model(example, needs).features.cpu()
        return time.perf_counter() - start

    return max(0.0, seconds(needs) - seconds(())) / len(example)
