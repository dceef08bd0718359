"""The result of `compare`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shiftguard.calibration.threshold import Promise
from shiftguard.core.stats.ranks import auroc
from shiftguard.evaluation.metrics import Estimate

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Standing:
    """One detector's figures, as means over the out-of-distribution sets.

    Attributes:
        detector: Its name, with the options that differ from their defaults.
        metrics: AUROC, AUPR and both forms of FPR95, each with a 95% interval.
        caught: The share of unknown rows that a guard with this detector would flag.
        false_alarms: The share of known rows that it flags, among those that neither it nor its
            threshold has seen. None if there are no such rows.
        fit_seconds: Statistics that detectors share are billed to the first.
        ms_per_row: On top of the model's own pass.
        known_scores: Of the in-distribution rows that the metrics come from.
        unknown_scores: Of each out-of-distribution set.
    """

    detector: str
    metrics: dict[str, Estimate]
    caught: float
    false_alarms: float | None
    fit_seconds: float
    ms_per_row: float
    known_scores: Tensor = field(repr=False)
    unknown_scores: dict[str, Tensor] = field(repr=False)

    def auroc_by_set(self) -> dict[str, float]:
        """The AUROC on each out-of-distribution set, by its name."""
        return {name: auroc(self.known_scores, x) for name, x in self.unknown_scores.items()}

    def record(self) -> dict[str, Any]:
        """The figures as one row of a table."""
        record: dict[str, Any] = {"detector": self.detector}
        for name, (value, low, high) in self.metrics.items():
            record |= {name: value, f"{name}_low": low, f"{name}_high": high}
        if len(self.unknown_scores) > 1:
            record |= {f"auroc_on_{name}": x for name, x in self.auroc_by_set().items()}
        names = ("caught", "false_alarms", "fit_seconds", "ms_per_row")
        return record | {name: getattr(self, name) for name in names}


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` finds. `result[name]` is one detector's `Standing`.

    Attributes:
        model: Its name.
        promise: What the thresholds were set for.
        standings: The best AUROC first.
        refused: Each unsound detector, with the reason.
    """

    model: str
    promise: Promise
    standings: list[Standing]
    refused: dict[str, str]

    @property
    def best(self) -> Standing:
        """The first of `standings`."""
        return self.standings[0]

    def __getitem__(self, detector: str) -> Standing:
        return {standing.detector: standing for standing in self.standings}[detector]

    def records(self) -> list[dict[str, Any]]:
        """One for each detector, all with the same keys. The refused ones come last."""
        ranked = [standing.record() | {"refused": None} for standing in self.standings]
        blank = dict.fromkeys(ranked[0]) if ranked else {}
        return ranked + [blank | {"detector": k, "refused": v} for k, v in self.refused.items()]

    def to_pandas(self) -> "pandas.DataFrame":
        """`records`, as a DataFrame."""
        import pandas

        return pandas.DataFrame(self.records())

    def answer(self) -> str:
        """The outcome, in a sentence or two."""
        if not self.standings:
            return "None of these detectors is sound for this model."
        best = self.best.metrics["auroc"]
        answer = f"{self.best.detector} ranks first, with an AUROC of {best.value:.1%}."
        auto = next((x for x in self.standings[1:] if x.detector == "auto"), None)
        if auto and auto.metrics["auroc"].value >= best.low:
            answer += " The default, auto, is within its interval."
        return answer

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows that the command line prints."""
        header = ["Detector", "AUROC", "95% interval", "Caught", "Fit, s", "ms a row"]
        rows = [
            [
                x.detector,
                f"{100 * x.metrics['auroc'].value:.1f}",
                f"{100 * x.metrics['auroc'].low:.1f} to {100 * x.metrics['auroc'].high:.1f}",
                f"{x.caught:.0%}",
                f"{x.fit_seconds:.2f}",
                f"{x.ms_per_row:.3f}",
            ]
            for x in self.standings
        ]
        return header, rows

    def __repr__(self) -> str:
        header, rows = self.table()
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
        refusals = [f"Not run, {name}: {reason}" for name, reason in self.refused.items()]
        return "\n".join([self.answer(), *lines, *refusals])
