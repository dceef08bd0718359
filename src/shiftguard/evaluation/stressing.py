"""What does shift cost a model, and which adapter wins it back?"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shiftguard import progress
from shiftguard.adapters import Adapter, Normal, registry
from shiftguard.data import Source, open_data
from shiftguard.data.labels import UNLABELLED, require_better_than_chance
from shiftguard.errors import ShiftguardError, require
from shiftguard.evaluation import diagnostics
from shiftguard.evaluation.outcomes import Diagnosis, Outcome, Refusal, StressResult
from shiftguard.evaluation.replay import UNADAPTED, Replay, Trace
from shiftguard.evaluation.samples import Sample, draw
from shiftguard.evaluation.shifts import CLEAN, OwnShift, Shift, named_shifts
from shiftguard.evaluation.streams import SKEWED, STREAMS, Domain, Entry, Stream, plan
from shiftguard.extraction import default_batch_size, prepared_batches
from shiftguard.fitting import Gathering, Material
from shiftguard.models import Inputs, TappedModel, load_model
from shiftguard.models.loading import DeviceLike, ModelLike
from shiftguard.signals import plain_tensors

AdapterLike = str | Adapter

_USUAL_ADAPTERS = ("auto", "neo", "norm-stats", "tent", "nctta")
_SPLIT_OFF = 512  # rows at most, where normal data is needed and none is given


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
    head: str | None = None,
    preprocess: Any = None,
    classes: Sequence[str] | None = None,
    device: DeviceLike = None,
) -> StressResult:
    """Streams shifted copies of labelled data through adapters, beside the unadapted model.

    Args:
        data: Normal, labelled data that the model was not trained on.
        adapters: Names, configured adapters or "all". A mapping gives each a title.
        shifts: Names of corruptions or text shifts, as "fog" or with a severity, "fog:2"; or "all".
        shifted: Your own shifts by name: labelled data, or a function of one text or one tensor.
        streams: Of "single", "continual", "mixed", "class-sorted", "one-class", "batch-of-one" and
            "open-set"; or "all".
        rows: How many to draw from `data`, from each of `shifted`, and from `unknown`.
        clean: Whether the data runs unshifted too.
        held_out: Normal data that every adapter is fitted on, as by `Guard.fit`. Without it, only
            a probe and the adapters that need it are, on rows split off `data`.
        unknown: Inputs of none of the model's classes, for the open-set stream.
    """
    numbers = {"rows": (rows, 1), "batch_size": (batch_size, 1), "seed": (seed, 0)}
    for name, (value, least) in numbers.items():
        whole = isinstance(value, int) and value >= least
        require(whole, f"{name} must be a whole number from {least}, not {value!r}.")
    require(isinstance(shifted, Mapping | None), "shifted maps a name to each dataset or function.")
    kinds, chosen = _stream_kinds(streams, unknown is not None), _adapters(adapters)
    tapped = load_model(model, head=head, preprocess=preprocess, classes=classes, device=device)
    made = named_shifts(tapped, _listed(() if shifts is None and shifted else shifts), severity)
    own = {str(name): x for name, x in (shifted or {}).items()}
    taken = own.keys() & {CLEAN, *made}
    require(not taken, f"Two shifts are named {min(taken, default='')!r}. Rename your own.")
    require(clean or made or own, "There is nothing to run. Name a shift, or leave clean=True.")
    sources = {name: open_data(x, tapped.modality) for name, x in own.items() if not callable(x)}
    normal, strangers = (
        x if x is None else open_data(x, tapped.modality) for x in (held_out, unknown)
    )
    of_classes = rows if set(kinds) & set(SKEWED) else 0

    with plain_tensors():
        source = open_data(data, tapped.modality)
        sample = draw(tapped, source, rows + _SPLIT_OFF * (normal is None), seed, True, of_classes)
        fitted = {name: x for name, x in chosen.items() if normal or x.needs_held_out}
        if normal is None and (fitted or tapped.head is None):
            normal, sample = _split(sample, rows)
        refused: list[Refusal] = []
        if normal is not None:
            material = _gather(tapped, normal, batch_size)
            tapped, sample = material.model, _unseen(sample, material, warn=held_out is not None)
            refused += _fit(fitted, material, normal, batch_size)
        tapped.softmax_head("stress")
        refused += _bind({k: x for k, x in chosen.items() if k not in fitted}, tapped)
        sample = replace(sample, shuffled=sample.shuffled[:rows])

        functions = {name: OwnShift(tapped, x) for name, x in own.items() if callable(x)}
        applied = ({CLEAN: Shift()} if clean else {}) | made | functions
        labels = sample.indices(tapped)
        domains = [Domain(name, sample, shift, labels) for name, shift in applied.items()]
        for name, source in sources.items():
            other = draw(tapped, source, rows, seed, True, of_classes)
            domains.append(Domain(name, other, Shift(), other.indices(tapped)))
        if strangers is not None:
            other = draw(tapped, strangers, len(sample.shuffled), seed, labelled=False)
            labels = torch.full((len(other.labels.codes),), UNLABELLED)
            for domain in domains:
                domain.unknown = Domain(domain.name, other, domain.shift, labels)

        planned = list(plan(kinds, domains, batch_size, seed))
        replay = Replay(tapped, planned, seed)
        outcomes = list(_run(replay, planned, chosen, refused))
        name = tapped.name or type(tapped.module).__name__
        return StressResult(
            name, severity, seed, batch_size, outcomes, refused, *_diagnose(replay, domains)
        )


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str | Adapter) else names


def _stream_kinds(streams: str | Sequence[str] | None, has_unknown: bool) -> list[str]:
    kinds = [str(x).strip().lower().replace("_", "-") for x in _listed(streams or ())]
    if not kinds or "all" in kinds:
        usual = STREAMS if kinds else ("single", "open-set")
        kinds = [kind for kind in usual if has_unknown or kind != "open-set"]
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
    if adapters is None:
        adapters = [name for name in _USUAL_ADAPTERS if name in registry.names()]
    listed = [y for x in _listed(adapters) for y in (registry.names() if x == "all" else [x])]
    return {str(x): x for x in (registry.create(x) for x in listed if x != UNADAPTED)}


def _split(sample: Sample, rows: int) -> tuple[Source, Sample]:
    """What `rows` leaves over becomes normal data, and at least a third of the sample does."""
    size = len(sample.shuffled)
    require(size > 1, "One row cannot be split for fitting. Add data, or pass held_out=.")
    held = sample.shuffled[-min(_SPLIT_OFF, max(size - rows, size // 3, 1)) :]
    return sample.source(held), sample.where(sample.rows.keys() - held)


def _gather(model: TappedModel, normal: Source, batch_size: int) -> Material:
    size = max(batch_size, default_batch_size(model))
    return Gathering(normal, None, None, None, (), size, lambda model: None).run(model)


def _unseen(sample: Sample, material: Material, warn: bool) -> Sample:
    """Rows that a probe or an adapter has been fitted on would flatter it."""
    unseen = sample.without({x % 2**64 for x in material.census.fitted_digests.tolist()})
    require(unseen.shuffled, "Every row of the data is in held_out too. Keep the two apart.")
    if warn and (seen := len(sample.shuffled) - len(unseen.shuffled)):
        warnings.warn(f"Left out {seen} rows that are in held_out too.", stacklevel=3)
    return unseen


def _bind(adapters: Mapping[str, Adapter], model: TappedModel) -> Iterator[Refusal]:
    for name, adapter in adapters.items():
        try:
            adapter.bind(model)
        except ShiftguardError as error:
            yield Refusal(name, None, str(error))


def _fit(
    adapters: Mapping[str, Adapter], material: Material, normal: Source, batch_size: int
) -> Iterator[Refusal]:
    def inputs() -> Iterator[Inputs]:
        batches = prepared_batches(material.model, normal, batch_size)
        return (batch.inputs for batch in batches if batch.inputs is not None)

    for name, adapter in adapters.items():
        try:
            with progress.task(f"Fitting {name}"):
                adapter.bind(material.model)
                adapter.fit(Normal(material.reference, inputs))
        except ShiftguardError as error:
            yield Refusal(name, None, str(error))


def _run(
    replay: Replay, streams: list[Stream], adapters: Mapping[str, Adapter], refused: list[Refusal]
) -> Iterator[Outcome]:
    """Adds to `refused` the adapters that cannot take a kind of stream."""
    model = replay.model
    with progress.task("Streaming", sum(len(x.entries()) for x in streams)) as advance:
        for stream in streams:
            out = {x.adapter for x in refused if x.stream in (None, stream.kind)}
            traces = replay.run(
                stream, {k: x for k, x in adapters.items() if k not in out}, advance
            )
            refused += [Refusal(k, stream.kind, x.refusal) for k, x in traces.items() if x.refusal]
            for x in _outcomes(stream, {k: x for k, x in traces.items() if not x.refusal}):
                if (
                    (x.adapter, x.shift) == (UNADAPTED, CLEAN)
                    and model.own_head
                    and x.stream not in SKEWED
                ):
                    labels = x.label[x.known]
                    require_better_than_chance(labels, x.predicted[x.known], model.own_head.classes)
                yield x


def _outcomes(stream: Stream, traces: Mapping[str, Trace]) -> Iterator[Outcome]:
    entries, places = stream.entries(), defaultdict(list)
    for place, entry in enumerate(entries):
        places[entry.domain.name].append(place)
    for shift, some in places.items():
        position, labels = torch.tensor(some), _labels(entries[place] for place in some)
        groups = [_group(entries[place]) for place in some]
        for name, trace in traces.items():
            cost = (trace.seconds_per_row, trace.peak_bytes)
            predicted = torch.tensor(trace.predicted)[position]
            confidence = torch.tensor(trace.confidence, dtype=torch.float64)[position]
            yield Outcome(
                name, stream.kind, shift, *cost, position, labels, predicted, confidence, groups
            )


def _labels(entries: Iterable[Entry]) -> Tensor:
    return torch.tensor([int(domain.labels[position]) for domain, position in entries])


def _group(entry: Entry) -> str | None:
    group = entry.domain.sample.rows[entry.position].group
    missing = group is None or group != group or entry.domain.labels[entry.position] == UNLABELLED
    return None if missing else str(group).strip() or None


def _diagnose(replay: Replay, domains: list[Domain]) -> tuple[dict[str, Diagnosis], Tensor, Tensor]:
    head = replay.model.softmax_head("stress")
    weight, bias = head.weight.cpu(), head.bias.cpu()
    features, labels, diagnoses = {}, {}, {}
    for domain in domains:
        entries = domain.entries()
        if not all(entry in replay.passes for entry in entries):  # only whole classes were run
            entries = domain.entries([at for rows in domain.sample.by_class() for at in rows])
        rows = features[domain.name] = torch.cat(
            [replay.passes[x].signals.features for x in entries]
        )
        truth = labels[domain.name] = _labels(entries)
        paired = domains[0].name == CLEAN != domain.name and domain.sample is domains[0].sample
        diagnoses[domain.name] = Diagnosis(
            diagnostics.alignment(rows, truth, weight, bias),
            diagnostics.decompose(features[CLEAN], rows, truth) if paired else None,
            diagnostics.concentration(features[CLEAN], rows) if paired else None,
        )
    reuse = diagnostics.centroid_reuse(features, labels, weight, bias)
    return diagnoses, diagnostics.centroid_similarity(features), reuse
