"""What does shift cost a model, and which adapter wins it back?"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from shiftguard.adapters import Adapter, registry
from shiftguard.calibration.threshold import Promise
from shiftguard.core import plain_tensors, progress
from shiftguard.data import Source, open_data
from shiftguard.data.labels import UNLABELLED, require_better_than_chance
from shiftguard.data.settling import for_source
from shiftguard.errors import ShiftguardError, require
from shiftguard.evaluation.diagnostics import Features, head_copy
from shiftguard.evaluation.stress.diagnosis import Diagnosis
from shiftguard.evaluation.stress.outcomes import (
    UNADAPTED,
    Outcome,
    Refusal,
    StressResult,
)
from shiftguard.evaluation.stress.replay import Candidate, Replay
from shiftguard.evaluation.stress.samples import Sample, draw
from shiftguard.evaluation.stress.shifts import CLEAN, OwnShift, named_shifts
from shiftguard.evaluation.stress.streams import SKEWED, STREAMS, Domain, Scenario, plan
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.fitting import Job, fit_parts, read_rows
from shiftguard.guard.settling import settled
from shiftguard.guard.stream import Stream
from shiftguard.modalities.base import Shift
from shiftguard.models import TappedModel, load_model
from shiftguard.models.loading import ModelLike

AdapterLike = str | Adapter

_DEFAULT_ADAPTERS = (
    "auto",
    "spectrum",
    "covariance",
    "burst",
    "neo",
    "norm-stats",
    "tent",
    "nctta",
)
_SPLIT_OFF = 512  # rows at most, where held-out data is needed and none is given


def stress(
    model: ModelLike,
    data: Any,
    *,
    adapters: AdapterLike | Sequence[AdapterLike] | Mapping[str, AdapterLike] | None = None,
    shifts: str | Sequence[str] | None = None,
    shifted: Mapping[str, Any] | None = None,
    streams: str | Sequence[str] | None = None,
    severity: int = 3,
    rows: int = 256,
    clean: bool = True,
    held_out: Any = None,
    unknown: Any = None,
    batch_size: int = 64,
    seed: int = 0,
    diagnostics: bool = False,
    **model_options: Any,
) -> StressResult:
    """Measures what shift costs a model, and which test-time adapter wins it back.

    It streams shifted copies of labelled data through each adapter, beside the unadapted model.

    Args:
        model: A hub name, a model folder or an `nn.Module`. It is never modified.
        data: Labelled, in-distribution data that the model was not trained on.
        adapters: Names, configured adapters or "all". A mapping gives each a title.
        shifts: Names of corruptions or text shifts, as "fog" or with a severity, "fog:2"; or "all".
        shifted: Your own shifts by name: labelled data, or a function of one text or one tensor.
        streams: Of "single", "continual", "mixed", "class-sorted", "one-class", "batch-of-one" and
            "open-set"; or "all".
        severity: From 1 to 5, for the shifts that name none of their own.
        rows: How many to draw from `data`, from each of `shifted`, and from `unknown`.
        clean: Whether the data runs unshifted too.
        held_out: In-distribution data that every adapter is fitted on, as by `Guard.fit`. Without
            it, only a probe and the adapters that need it are, on rows split off `data`.
        unknown: Out-of-distribution inputs, of none of the model's classes, for "open-set".
        batch_size: Rows for each step of an adapter.
        seed: Sets the sample, the shifts and the order.
        diagnostics: Whether the report shows NEO's and NCTTA's analyses of each shift.
        **model_options: `head`, `preprocess`, `classes`, `device` and the like, as for `Guard`.

    Returns:
        An outcome for each adapter, stream and shift. An adapter that is unsound for the model or
            for a stream is listed in `refused`, and the others go on.

    Raises:
        ShiftguardError: An option is not valid, the model is no classifier, the data has no labels
            or not the model's, or a shift makes a row unusable.
    """
    numbers = {"rows": (rows, 1), "batch_size": (batch_size, 1), "seed": (seed, 0)}
    for name, (value, least) in numbers.items():
        whole = isinstance(value, int) and value >= least
        require(whole, f"{name} must be a whole number from {least}, not {value!r}.")
    require(isinstance(shifted, Mapping | None), "shifted maps a name to each dataset or function.")
    kinds, chosen = _stream_kinds(streams, unknown is not None), _adapters(adapters)
    tapped = load_model(model, **model_options)

    def opened(given: Any) -> Source:
        return open_data(given, tapped.modality, tapped.classes)

    normal = None if held_out is None else opened(held_out)
    ood = None if unknown is None else open_data(unknown, tapped.modality)
    tapped, (source, normal) = settled(tapped, [opened(data), normal])
    assert source is not None
    made = named_shifts(
        tapped.modality, _listed(() if shifts is None and shifted else shifts), severity
    )
    own = {str(name): x for name, x in (shifted or {}).items()}
    taken = own.keys() & {CLEAN, *made}
    require(not taken, f"Two shifts are named {min(taken, default='')!r}. Rename your own.")
    require(clean or made or own, "There is nothing to run. Name a shift, or leave clean=True.")
    sources = {name: opened(x) for name, x in own.items() if not callable(x)}
    for extra in filter(None, (*sources.values(), ood)):
        same = for_source(tapped.modality, extra) is tapped.modality
        require(same, f"{extra.name} has a value_range of its own. State one for all the data.")
    of_classes = rows if set(kinds) & set(SKEWED) else 0

    with plain_tensors():
        sample = draw(tapped, source, rows + _SPLIT_OFF * (normal is None), seed, True, of_classes)
        for shift in made.values():  # what does not suit the data fails before the long work
            shift.apply(sample.rows[sample.shuffled[0]].item, 0)
        fitted = {name: x for name, x in chosen.items() if normal or x.needs_held_out}
        if normal is None and (fitted or tapped.logit_task is None):
            split, sample = _split(sample, rows)
            normal = replace(split, settled=True)
        tapped, seen, candidates, refused = _prepare(tapped, chosen, fitted, normal, batch_size)
        sample = _unseen(sample, seen).first(rows)

        functions = {name: OwnShift(tapped.modality, x) for name, x in own.items() if callable(x)}
        applied = ({CLEAN: Shift()} if clean else {}) | made | functions
        labels = sample.indices(tapped)
        domains = [Domain(name, sample, shift, labels) for name, shift in applied.items()]
        for name, source in sources.items():
            other = _unseen(draw(tapped, source, rows, seed, True, of_classes), seen)
            domains.append(Domain(name, other, Shift(), other.indices(tapped)))
        if ood is not None:
            other = draw(tapped, ood, len(sample.shuffled), seed, labelled=False)
            labels = torch.full((len(other.labels.codes),), UNLABELLED)
            for domain in domains:
                domain.unknown = Domain(domain.name, other, domain.shift, labels)

        scenarios = list(plan(kinds, domains, batch_size, seed))
        replay = Replay(tapped, scenarios, seed)
        if clean and not tapped.probed:
            _require_own_labels(replay, next(plan(["single"], domains, batch_size, seed)))
        outcomes, stopped = _run(replay, scenarios, candidates)
        diagnoses = _diagnose(replay, domains, skewed=set(kinds) <= set(SKEWED))
    refused += stopped
    found = outcomes, refused, diagnoses
    return StressResult(tapped.title, severity, seed, batch_size, *found, diagnostics)


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str | Adapter) else names


def _stream_kinds(streams: str | Sequence[str] | None, has_unknown: bool) -> list[str]:
    kinds = [str(x).strip().lower().replace("_", "-") for x in _listed(streams or ())]
    if not kinds or "all" in kinds:
        offered = STREAMS if kinds else ("single", "open-set")
        kinds = [kind for kind in offered if has_unknown or kind != "open-set"]
    for kind in kinds:
        require(kind in STREAMS, f"There is no stream {kind!r}. Choose from: {', '.join(STREAMS)}.")
    require(
        has_unknown or "open-set" not in kinds,
        "The open-set stream needs inputs of other classes. Pass unknown= (--unknown).",
    )
    return list(dict.fromkeys(kinds))


def _adapters(adapters: Any) -> dict[str, Adapter]:
    if isinstance(adapters, Mapping):
        require(
            UNADAPTED not in adapters, f"{UNADAPTED!r} is the unadapted model. Use another title."
        )
        return {str(title): registry.create(x) for title, x in adapters.items()}
    given = _DEFAULT_ADAPTERS if adapters is None else _listed(adapters)
    listed = [y for x in given for y in (registry.names() if x == "all" else [x])]
    return {str(x): x for x in (registry.create(x) for x in listed if x != UNADAPTED)}


def _split(sample: Sample, rows: int) -> tuple[Source, Sample]:
    """What `rows` leaves over becomes held-out data, and at least a third of the sample does."""
    size = len(sample.shuffled)
    require(size > 1, "One row cannot be split for fitting. Add data, or pass held_out=.")
    held = sample.shuffled[-min(_SPLIT_OFF, max(size - rows, size // 3, 1)) :]
    return sample.source(held), sample.without(set(held))


def _prepare(
    model: TappedModel,
    adapters: Mapping[str, Adapter],
    to_fit: Mapping[str, Adapter],
    normal: Source | None,
    batch_size: int,
) -> tuple[TappedModel, set[int], dict[str, Candidate], list[Refusal]]:
    """The model with any probe, the digests of the rows fitted on, and each adapter or refusal."""
    job = normal and Job(normal, batch_size=batch_size, adapters=list(to_fit.values()))
    rows = job and read_rows(model, job)
    model, candidates, refused = rows.model if rows else model, {}, []
    model.softmax_classes("stress")
    for name, adapter in adapters.items():
        try:
            adapter.attach(model)
            fitted = Fitted(Promise(0.05, 0.9), batch_size, None)
            fitted = fit_parts(rows, fitted, adapter) if rows and name in to_fit else fitted
            candidates[name] = Candidate(fitted, Stream.start(fitted, adapter))
        except ShiftguardError as error:
            refused.append(Refusal(name, None, str(error)))
    return model, set(rows.digests.tolist() if rows else ()), candidates, refused


def _unseen(sample: Sample, seen: set[int]) -> Sample:
    """Rows that a probe or an adapter has been fitted on would flatter it."""
    unseen = sample.without({at for at, digest in sample.digests.items() if digest in seen})
    require(unseen.shuffled, f"Every row of {sample.name} is in held_out too. Keep the two apart.")
    if count := len(sample.shuffled) - len(unseen.shuffled):
        warnings.warn(f"Left out {count} rows that repeat rows used for fitting.", stacklevel=3)
    return unseen


def _require_own_labels(replay: Replay, clean: Scenario) -> None:
    """This pass is kept, so the streams that follow do not pay for it again."""
    with progress.task("Checking the labels", len(clean.entries())) as advance:
        (outcome,) = replay.run(clean, {}, advance)[UNADAPTED].outcomes(UNADAPTED, clean)
    require_better_than_chance(outcome.label, outcome.predicted, replay.model.logit_count)


def _run(
    replay: Replay, scenarios: list[Scenario], adapters: Mapping[str, Candidate]
) -> tuple[list[Outcome], list[Refusal]]:
    outcomes: list[Outcome] = []
    refused: dict[tuple[str, str], Refusal] = {}  # by adapter and kind of stream
    with progress.task("Streaming", sum(len(x.entries()) for x in scenarios)) as advance:
        for scenario in scenarios:
            able = {name: x for name, x in adapters.items() if (name, scenario.kind) not in refused}
            for name, trace in replay.run(scenario, able, advance).items():
                if trace.refusal:
                    refused[name, scenario.kind] = Refusal(name, scenario.kind, trace.refusal)
                else:
                    outcomes += trace.outcomes(name, scenario)
    # A mean over only the shifts before a refusal could not be compared with the others'.
    return [x for x in outcomes if (x.adapter, x.stream) not in refused], list(refused.values())


def _diagnose(replay: Replay, domains: list[Domain], skewed: bool) -> dict[str, Diagnosis]:
    weight, bias = head_copy(replay.model.head)
    diagnoses: dict[str, Diagnosis] = {}
    for domain in domains:
        entries = domain.sorted_entries() if skewed else domain.entries()
        features = torch.cat([replay.passes[entry][0].features for entry in entries])
        labels = torch.tensor([entry.label for entry in entries])
        paired = CLEAN in diagnoses and domain.sample is domains[0].sample
        clean = diagnoses[CLEAN].shifted.features if paired else None
        diagnoses[domain.name] = Diagnosis(Features(features, labels, weight, bias), clean)
    return diagnoses
