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
    """One detector. Figures are means over the unknown sets."""

    detector: str
    metrics: dict[str, Estimate]
    caught: float  # the share of unknown rows that a guard with this detector would flag
    false_alarms: float  # and the share of known ones
    fit_seconds: float  # statistics that detectors share are billed to the first
    ms_per_row: float  # on top of the model's own pass
    known_scores: Tensor = field(repr=False)
    unknown_scores: dict[str, Tensor] = field(repr=False)

    def auroc_by_set(self) -> dict[str, float]:
        return {name: auroc(self.known_scores, x) for name, x in self.unknown_scores.items()}

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"detector": self.detector}
        for name, (value, low, high) in self.metrics.items():
            record |= {name: value, f"{name}_low": low, f"{name}_high": high}
        if len(self.unknown_scores) > 1:
            record |= {f"auroc_on_{name}": x for name, x in self.auroc_by_set().items()}
        names = ("caught", "false_alarms", "fit_seconds", "ms_per_row")
        return record | {name: getattr(self, name) for name in names}


@dataclass(frozen=True, repr=False)
class Comparison:
    model: str
    promise: Promise
    standings: list[Standing]  # best AUROC first
    refused: dict[str, str]  # each unsound detector, with the reason

    @property
    def best(self) -> Standing:
        return self.standings[0]

    def __getitem__(self, detector: str) -> Standing:
        return {standing.detector: standing for standing in self.standings}[detector]

    def records(self) -> list[dict[str, Any]]:
        """One for each detector, all with the same keys. The refused ones come last."""
        ranked = [standing.record() | {"refused": None} for standing in self.standings]
        blank = dict.fromkeys(ranked[0]) if ranked else {}
        return ranked + [blank | {"detector": k, "refused": v} for k, v in self.refused.items()]

    def to_pandas(self) -> "pandas.DataFrame":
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
