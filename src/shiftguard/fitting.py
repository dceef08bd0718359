"""From the user's data to rows for fitting and, apart from them, rows for the threshold."""

import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shiftguard import progress
from shiftguard.adapters import Normal
from shiftguard.calibration.threshold import Promise
from shiftguard.data import Source
from shiftguard.data.labels import UNLABELLED, Labels, require_better_than_chance
from shiftguard.detectors import Reference
from shiftguard.errors import require
from shiftguard.extraction import Extraction, extracted_batches, first_occurrences, prepared_batches
from shiftguard.models import Inputs, Need, TappedModel
from shiftguard.models.probe import fit_probe
from shiftguard.parts import Part

_PLENTY = 5000  # calibration rows; more would hardly move the threshold
_SMALL_CORPUS = 10_000_000  # characters, whose token states take some 5 GB of disk


class Census(Part):
    """What became of the rows given to `fit`."""

    fitting: int
    calibration: int
    outliers: int
    duplicates: int
    skipped: int
    fitted_digests: Tensor  # so that no threshold or metric is later taken from these rows


@dataclass(frozen=True)
class Material:
    model: TappedModel  # with its probe, if one was learnt
    reference: Reference
    calibration: Reference
    census: Census
    digests: Tensor  # of every row that was read

    def normal(self, source: Source, batch_size: int) -> Normal:
        """What an adapter is fitted on."""

        def inputs() -> Iterator[Inputs]:
            found = False
            for prepared in prepared_batches(self.model, source, batch_size):
                if prepared.inputs is not None:
                    found = True
                    yield prepared.inputs
            require(found, "This adapter reads held_out twice. Pass a list, not an iterator.")

        return Normal(self.reference, inputs, self.calibration)


@dataclass(frozen=True)
class Gathering:
    """The arguments of `fit`, and the work that all detectors have in common."""

    held_out: Source
    train: Source | None
    outliers: Source | None
    promise: Promise | None  # None where no threshold is to be set
    needs: Collection[Need]
    batch_size: int
    check: Callable[[TappedModel], None]  # raises for an unsound method, as early as it can
    monitored: bool = False  # an adapter's drift monitor needs calibration rows too
    wishes: Collection[Need] = ()

    def run(self, model: TappedModel) -> Material:
        if self.held_out.size is not None:
            self._require_enough(self.held_out.size, "")
        if self.wishes and _is_small_and_unlabelled(self.held_out, self.train, self.outliers):
            return replace(self, needs=[*self.needs, *self.wishes], wishes=()).run(model)
        material = self._gather(model.with_probe(None, None) if model.probed else model)
        self.check(material.model)
        if material.model.probe and any(need.uses_logits for need in self.needs):
            return self._gather(material.model)
        return material

    def _gather(self, model: TappedModel) -> Material:
        extraction = Extraction()
        held_out, train, outliers = (
            self._extract(model, source, extraction, labelled)
            for source, labelled in (
                (self.held_out, True),
                (self.train, True),
                (self.outliers, False),
            )
        )
        digests = extraction.digests
        unique = first_occurrences(digests)
        held_out, train, outliers = (rows[unique[rows]] for rows in (held_out, train, outliers))
        lost = f" once duplicates and {extraction.skipped} unusable rows are left out"
        reason = f" (first: {extraction.first_error})" if extraction.first_error else ""
        self._require_enough(len(held_out), lost + reason)
        require(self.outliers is None or len(outliers), f"outliers has no rows{lost}{reason}.")

        # Digests are random, so their order is a shuffle that the order of the rows cannot sway.
        shuffled, count = (
            held_out[digests[held_out].argsort()],
            self._calibration_size(len(held_out)),
        )
        calibration, fitting = shuffled[:count], torch.cat([shuffled[count:], train]).sort().values
        require(len(fitting), f"No rows remain for fitting{lost}{reason}. Add data.")

        def view(rows: Tensor, labels: Tensor) -> Reference:
            rows = rows.sort().values
            unseen = ~torch.isin(rows, train)
            return Reference(
                extraction.store,
                rows,
                labels[rows],
                unseen,
                model.head,
                model.probed,
                None,
                model.device,
            )

        if model.head is None:
            classes = extraction.labels.own_classes(fitting)
            model = _with_probe(
                model, view(fitting, extraction.labels.own_indices(classes)), classes
            )
        labels = _labels(model, extraction)
        reference = _complete(view(fitting, labels))
        if len(outliers):
            reference = replace(reference, outliers=_complete(view(outliers, labels)))
        duplicates = len(unique) - int(unique.sum())
        census = Census(
            len(fitting),
            count,
            len(outliers),
            duplicates,
            extraction.skipped,
            digests[torch.cat([fitting, outliers])],
        )
        warn_of_skipped(extraction)
        return Material(model, reference, _complete(view(calibration, labels)), census, digests)

    def _extract(
        self, model: TappedModel, source: Source | None, extraction: Extraction, labelled: bool
    ) -> Tensor:
        def fail_early() -> None:
            if model.head:
                self.check(model)
            if model.own_head and model.classes:
                extraction.labels.indices(model.classes)

        if source is None:
            return torch.arange(0)
        return extraction.add(
            source,
            extracted_batches(model, source, self.needs, self.batch_size),
            wants_labels=lambda: labelled and (not model.head or _classifies(model)),
            after_first=fail_early,
        )

    def _calibration_size(self, rows: int) -> int:
        if not (self.promise or self.monitored):
            return 0
        needed = self.promise.rows_needed if self.promise else 0
        return max(needed, min(rows // 2, max(_PLENTY, 4 * needed)))

    def _require_enough(self, rows: int, detail: str) -> None:
        require(self.promise or rows, f"held_out has no rows{detail}. Pass some normal data.")
        if self.promise:
            needed = self.promise.rows_needed
            total = needed if self.train else 2 * needed
            require(
                rows >= total,
                f"held_out has {rows} rows{detail}, and needs {total}: promising {self.promise} "
                f"takes {needed} calibration rows"
                + ("" if self.train else ", and as many fit the detector")
                + ". Add data, raise false_alarms or lower certainty.",
            )


def warn_of_skipped(extraction: Extraction) -> None:
    if extraction.skipped:
        count, first = extraction.skipped, extraction.first_error
        warnings.warn(f"Left out {count} unusable rows. The first is {first}.", stacklevel=3)


def _is_small_and_unlabelled(
    held_out: Source, train: Source | None, outliers: Source | None
) -> bool:
    """Reads the texts ahead, which an iterator does not allow."""
    characters, labels = 0, Labels()
    for source in filter(None, (held_out, train, outliers)):
        if source.size is None or source.ready:
            return False
        for batch in source.batches(1024):
            characters += sum(len(item) for item in batch.items if isinstance(item, str))
            labels.extend(batch, () if source is outliers else range(len(batch)))
            if characters > _SMALL_CORPUS or len(labels.distinct.keys() - {None}) > 1:
                return False
    return True


def _classifies(model: TappedModel) -> bool:
    return model.head is not None and model.head.task == "classification"


def _with_probe(model: TappedModel, data: Reference, classes: list[str]) -> TappedModel:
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


def _labels(model: TappedModel, extraction: Extraction) -> Tensor:
    predictions = extraction.predictions
    if model.classes is None or not _classifies(model):
        return torch.zeros_like(predictions)
    if model.probe:
        return extraction.labels.own_indices(model.classes)
    labels = extraction.labels.indices(model.classes)
    require_better_than_chance(labels, predictions, len(model.classes))
    return torch.where(labels == UNLABELLED, predictions, labels)


def _complete(data: Reference) -> Reference:
    """Rows without a label take the probe's prediction."""
    missing = data.labels == UNLABELLED
    if not missing.any():
        return data
    predicted = data[missing].map(lambda signals: signals.z.argmax(1)).cpu()
    return replace(data, labels=data.labels.masked_scatter(missing, predicted))
