"""What `Guard.review` returns."""

import os
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shiftguard.core.files import replacing
from shiftguard.data import open_data
from shiftguard.guard.base import BaseGuard
from shiftguard.guard.review.check import CheckReport
from shiftguard.guard.review.findings import Findings
from shiftguard.guard.verdict import Verdict

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, repr=False, eq=False)
class Review:
    """Verdicts, with the flagged rows grouped and explained. It shows itself in a notebook.

    Attributes:
        verdict: As a new stream of the guard gives it.
        cluster: For each row, its group among the flagged rows, where 0 is the largest. It is −1
            for a row that is not flagged, or is like no other.
        neighbours: For each row, the sources of its three nearest normal rows, nearest first. The
            list is empty for a row that is not flagged.
        accuracy: From 0 to 1: measured where there are labels, else estimated, or None where it
            cannot be told.
        unflagged_accuracy: On the labelled rows that are not flagged, if there are any.
        estimated: Whether `accuracy` is an estimate.
    """

    verdict: Verdict
    cluster: Tensor
    neighbours: list[list[str]]
    accuracy: float | None
    unflagged_accuracy: float | None
    estimated: bool
    _report: CheckReport = field(repr=False)

    def to_pandas(self) -> "pandas.DataFrame":
        """Returns the verdict and each row's `cluster`. Add a column `review` for `update`."""
        return self.verdict.to_pandas().assign(cluster=self.cluster.numpy())

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Renders the page. It holds thumbnails or excerpts of some of the inputs.

        Args:
            path: A file to write it to.

        Returns:
            One self-contained HTML page.

        Raises:
            ShiftguardError: There are no rows, or the file cannot be written.
        """
        page = self._report.html()
        if path is not None:
            with replacing(Path(path)) as partial:
                partial.write_text(page, encoding="utf-8")
        return page

    def _repr_html_(self) -> str:
        """In a frame, so that its styles leave the notebook's alone."""
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.to_html())}"></iframe>'

    def __repr__(self) -> str:
        flagged = 0 if self.verdict.unknown is None else int(self.verdict.unknown.sum())
        groups = len(self.cluster[self.cluster >= 0].unique())
        about = "about " * self.estimated
        accuracy = "" if self.accuracy is None else f", accuracy {about}{self.accuracy:.1%}"
        return f"<Review: {len(self.verdict)} rows, {flagged} unknown, {groups} groups{accuracy}>"


def review(guard: BaseGuard, inputs: Any) -> Review:
    findings = Findings(guard.new_stream(), clustered=True)
    source, batches = open_data(inputs, guard.model.modality, guard.classes), []
    report = CheckReport.of(findings, source)
    for batch, judged in findings.guard.judged(source):
        batches.append(findings.add(batch, judged))
        report.add(findings.verdict(batches[-1:]))
    retained, accuracy = guard.fitted.retained, findings.accuracy
    names = (
        [x for _, references in retained.known() for x in references.names()] if retained else []
    )
    neighbours: list[list[str]] = [[] for _ in range(findings.rows)]
    for row, near in zip(findings.flagged[0].tolist(), findings.neighbours(), strict=True):
        neighbours[row] = [names[x] for x in near]
    return Review(
        findings.verdict(batches),
        findings.cluster_column(),
        neighbours,
        accuracy.overall if accuracy else None,
        accuracy.unflagged if accuracy else None,
        bool(accuracy and accuracy.overall is not None and not accuracy.labelled),
        report,
    )
