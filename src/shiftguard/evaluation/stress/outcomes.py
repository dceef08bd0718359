"""What `stress` finds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shiftguard.core.stats.ranks import auroc
from shiftguard.errors import require
from shiftguard.evaluation import accuracy as measures
from shiftguard.evaluation import diagnostics
from shiftguard.evaluation.stress.shifts import CLEAN

if TYPE_CHECKING:
    import pandas as pd

UNADAPTED = "none"
MEASURES = ("accuracy", "ece", "worst_group", "auroc", "oscr", "seconds_per_row", "peak_bytes")


@dataclass(frozen=True)
class Outcome:
    """One adapter on the rows of one shift in one stream. Tensors are [rows], in stream order."""

    adapter: str
    stream: str
    shift: str
    seconds_per_row: float  # with the model's own pass, and without making the batch
    peak_bytes: int  # of tensors, beyond the model's weights and the batch
    position: Tensor = field(repr=False)  # in the stream, which may hold other shifts too
    label: Tensor = field(repr=False)  # −1 for the unknown rows of an open-set stream
    predicted: Tensor = field(repr=False)
    confidence: Tensor = field(repr=False)
    groups: Sequence[str | None] = field(repr=False)

    @property
    def known(self) -> Tensor:
        return self.label >= 0

    @property
    def correct(self) -> Tensor:
        """Of the known rows."""
        return (self.predicted == self.label)[self.known]

    @property
    def accuracy(self) -> float:
        return measures.accuracy(self.correct)

    @property
    def ece(self) -> float:
        return measures.calibration_error(self.confidence[self.known], self.correct)

    @property
    def worst_group(self) -> float | None:
        return measures.worst_group(self.predicted == self.label, self.groups)

    @property
    def auroc(self) -> float | None:
        """How well low confidence marks the unknown rows."""
        doubt, known = -self.confidence, self.known
        return None if known.all() else auroc(doubt[known], doubt[~known])

    @property
    def oscr(self) -> float | None:
        doubt, known = -self.confidence, self.known
        return None if known.all() else measures.oscr(doubt[known], self.correct, doubt[~known])


class Refusal(NamedTuple):
    adapter: str
    stream: str | None  # None for all of them
    reason: str


class Diagnosis:
    """What one shift does to the unadapted model's features."""

    def __init__(self, shifted: diagnostics.Features, clean: Tensor | None) -> None:
        self.shifted, self.clean = shifted, clean
        self.alignment = diagnostics.alignment(*shifted)
        self.decomposition = self.concentration = None
        if clean is not None:
            self.decomposition = diagnostics.decompose(clean, shifted.features, shifted.labels)
            self.concentration = diagnostics.concentration(clean, shifted.features)

    def summary(self) -> dict[str, Any]:
        groups, parts, curve = self.alignment.groups(), self.decomposition, self.concentration
        means = {name: float(x.mean()) if len(x) else None for name, x in groups.items()}
        if parts is None or curve is None:
            return {"alignment": means}
        return {
            "alignment": means,
            "shares": parts.shares,
            "likeness": {name: x._asdict() for name, x in parts.likeness.items()},
            "dimensions_for_80_percent": int((curve < 0.8).sum()) + 1,
        }


@dataclass(frozen=True)
class StressResult:
    model: str
    severity: int
    seed: int
    batch_size: int
    outcomes: list[Outcome] = field(repr=False)
    refused: list[Refusal]
    diagnoses: dict[str, Diagnosis] = field(repr=False)  # by shift

    @property
    def adapters(self) -> list[str]:
        """The first is "none", the unadapted model."""
        return list(dict.fromkeys(outcome.adapter for outcome in self.outcomes))

    @property
    def streams(self) -> list[str]:
        return list(dict.fromkeys(outcome.stream for outcome in self.outcomes))

    @property
    def shifts(self) -> list[str]:
        return list(self.diagnoses)

    @property
    def centroid_similarity(self) -> Tensor:
        """[shifts, shifts]"""
        return diagnostics.centroid_similarity(x.shifted for x in self.diagnoses.values())

    @property
    def centroid_reuse(self) -> Tensor:
        """[shifts, shifts]: the accuracy on the column's shift with the row's centroid."""
        return diagnostics.centroid_reuse([x.shifted for x in self.diagnoses.values()])

    def select(
        self, adapter: str | None = None, stream: str | None = None, shift: str | None = None
    ) -> list[Outcome]:
        return [
            x
            for x in self.outcomes
            if adapter in (None, x.adapter)
            and stream in (None, x.stream)
            and shift in (None, x.shift)
        ]

    def mean(
        self, adapter: str, stream: str = "single", shift: str | None = None, of: str = "accuracy"
    ) -> float | None:
        """A measure on one shift, or its mean over all but the clean data. None if it has none."""
        require(of in MEASURES, f"There is no measure {of!r}. Choose from: {', '.join(MEASURES)}.")
        chosen = [x for x in self.select(adapter, stream, shift) if shift or x.shift != CLEAN]
        values = [value for x in chosen if (value := getattr(x, of)) is not None]
        return statistics.fmean(values) if values else None

    def along(self, adapter: str, stream: str = "continual") -> Tensor:
        """Whether each row of a continual or mixed stream was right, in stream order."""
        parts = self.select(adapter, stream)
        require(
            parts and stream in ("continual", "mixed"),
            f"{adapter} ran no {stream} stream of all shifts. Use select.",
        )
        order = torch.cat([part.position for part in parts]).argsort()
        return torch.cat([part.correct for part in parts])[order]

    def records(self) -> list[dict[str, Any]]:
        """One for each outcome, and then one for each refusal."""
        unadapted = {(x.stream, x.shift): x.accuracy for x in self.select(UNADAPTED)}
        names = ("adapter", "stream", "shift", "rows", "unadapted_accuracy", *MEASURES, "error")
        blank: dict[str, Any] = dict.fromkeys(names)
        return [
            blank
            | {name: getattr(x, name) for name in (*names[:3], *MEASURES)}
            | {"rows": len(x.correct), "unadapted_accuracy": unadapted[x.stream, x.shift]}
            for x in self.outcomes
        ] + [
            blank | {"adapter": x.adapter, "stream": x.stream, "error": x.reason}
            for x in self.refused
        ]

    def to_pandas(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.records())

    def to_dict(self) -> dict[str, Any]:
        """The figures and the diagnostics' summaries, as JSON values."""
        return {
            **{name: getattr(self, name) for name in ("model", "severity", "seed", "batch_size")},
            "outcomes": self.records()[: len(self.outcomes)],
            "refused": [refusal._asdict() for refusal in self.refused],
            "diagnoses": {name: diagnosis.summary() for name, diagnosis in self.diagnoses.items()},
            "centroid_similarity": self.centroid_similarity.tolist(),
            "centroid_reuse": self.centroid_reuse.tolist(),
        }
