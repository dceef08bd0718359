"""The report of `check`."""

import math
from collections import Counter
from typing import Any, Self

import numpy as np

from shiftguard.calibration.threshold import Threshold
from shiftguard.data import Source, open_data
from shiftguard.errors import require
from shiftguard.guard.base import BaseGuard
from shiftguard.guard.review.advice import Invocation, crowding, next_steps
from shiftguard.guard.review.findings import Findings
from shiftguard.guard.review.gallery import examples
from shiftguard.guard.review.groups import groups
from shiftguard.guard.review.tally import Tally
from shiftguard.guard.review.timeline import ScoreSample, Timeline
from shiftguard.guard.verdict import Verdict
from shiftguard.pages.charts import HALF, Array, Axis, Chart
from shiftguard.pages.page import render

_SHOWN_CLASSES = 10
_BINS = 64


class CheckReport(Tally):
    """A page that sums up a stream of verdicts, gathered in constant memory.

    `add` each verdict of `guard.stream(data)` as it comes, and then ask for the `html`. The page
    shows the scores against the in-distribution calibration data, the inputs that lie furthest
    out of distribution, and the flags and the drift along the stream.

    Args:
        guard: The fitted guard, before it has judged `data`.
        data: The inputs. They are read again for the thumbnails.
        title: What the page calls the data. By default, its own name.

    Raises:
        ShiftguardError: The data cannot be opened.
    """

    def __init__(self, guard: BaseGuard, data: Any, title: str | None = None) -> None:
        super().__init__()
        self._guard, self._source = guard, open_data(data, guard.model.modality, guard.classes)
        self._title = title or self._source.name
        self._earlier_rows = 0 if guard.drift is None else guard.drift.rows
        self._scores, self._timeline = ScoreSample(), Timeline()
        self._findings: Findings | None = None
        self._invocation: Invocation | None = None
        self._flagged: Counter[int] = Counter()

    @classmethod
    def of(cls, findings: Findings, source: Source, invocation: Invocation | None = None) -> Self:
        """The page of a review, which shows the `findings` and reads no input a second time."""
        report = cls(findings.guard, source)
        report._findings, report._invocation = findings, invocation
        return report

    def add(self, verdict: Verdict) -> None:
        """Counts the next rows of the stream.

        Args:
            verdict: The guard's latest verdict.
        """
        super().add(verdict)
        if verdict.label is not None and verdict.unknown is not None:
            self._flagged.update(verdict.label[verdict.unknown].tolist())
        if verdict.score is not None and verdict.unknown is not None:
            drift = self._guard.drift
            threshold, scores = self._guard.fitted.threshold, verdict.score
            if threshold and threshold.scales and verdict.label is not None:  # as the threshold's
                device = threshold.scores.device
                scores = threshold.scales(scores.to(device), verdict.label.to(device)).cpu()
            self._scores.add(scores.numpy())
            self._timeline.add(verdict.unknown.numpy(), None if drift is None else drift.evidence)

    def html(self) -> str:
        """Renders the report of the rows so far.

        Returns:
            One self-contained HTML page.

        Raises:
            ShiftguardError: No rows have been added.
        """
        require(self.rows, "The report has no rows. Add the verdicts of guard.stream(data) first.")
        guard, fitted, scores = self._guard, self._guard.fitted, self._scores.values
        threshold, drift = fitted.threshold, guard.drift
        since = None if drift is None or drift.since is None else drift.since - self._earlier_rows
        highest = [row for row in self.most_unknown() if row.unknown] or self.most_unknown()[:8]
        findings = self._findings
        return render(
            __package__,
            "check.html",
            tally=self,
            data=self._title,
            model=guard.model.title,
            fitted=fitted,
            adapter=guard.adapter,
            drift=drift,
            since=since,
            scores=_score_chart(scores, threshold) if threshold and len(scores) else None,
            examples=[] if findings else examples(highest, self._source, guard.model.modality),
            groups=groups(findings) if findings else [],
            cluster_count=int(findings.clusters.max()) + 1
            if findings and len(findings.clusters)
            else 0,
            accuracy=findings and findings.accuracy,
            crowding=crowding(guard, self),
            steps=next_steps(findings, self, self._invocation) if findings else [],
            classes=self._classes(),
            class_count=len(self.predicted),
            flags=self._flag_chart(since) if threshold else None,
            evidence=self._evidence_chart(since) if len(self._timeline.evidence) > 1 else None,
        )

    def _classes(self) -> list[tuple[str, int, int]]:
        """Names, rows and flagged rows; the most flagged first."""
        names = self._guard.classes or []
        rows = [(names[x], count, self._flagged[x]) for x, count in self.predicted.items()]
        return sorted(rows, key=lambda row: (-row[2], -row[1]))[:_SHOWN_CLASSES]

    def _stream_chart(self, description: str, y: Axis, since: int | None) -> Chart:
        chart = Chart(description, Axis.linear("Row", 0, self.rows, ",.0f", False), y, HALF, 240)
        if since is not None and since >= 0:
            chart.area(np.array([since, self.rows]), np.full(2, y.high), "band")
            chart.legend["Since the drift began"] = "band"
        return chart

    def _flag_chart(self, since: int | None) -> Chart:
        edges, shares = self._timeline.flagged_shares()
        promised = self._guard.fitted.promise.false_alarms
        y = Axis.linear("Flagged", 0, min(1, max(shares.max(), 2 * promised)), ".0%")
        chart = self._stream_chart("The share of flagged inputs along the stream", y, since)
        chart.bars(edges, shares, "unknown pale")
        chart.level(promised, "")
        chart.legend["The promise on normal data"] = "dashed"
        return chart

    def _evidence_chart(self, since: int | None) -> Chart:
        rows, evidence = zip(*self._timeline.evidence.items(), strict=True)
        y = Axis.log("Evidence of drift", min(max(min(evidence), 1e-6), 0.01), 10)
        chart = self._stream_chart("The drift monitor's evidence along the stream", y, since)
        chart.level(1, "Alarm")
        chart.line(rows, evidence, "known")
        chart.dot(rows[-1], evidence[-1], "known", f"{evidence[-1]:.3g}")
        return chart


def _round_ticks(edges: Array) -> dict[float, str]:
    """On a strongly compressed axis, the roundest number in each of a few stretches."""
    if np.diff(edges).max() < 4 * np.diff(edges).min():
        return Axis.linear("", edges[0], edges[-1], ",.8g", widen=False).ticks
    ends = np.interp(np.linspace(0, len(edges) - 1, 22), np.arange(len(edges)), edges)
    ticks = {}
    for low, high in zip(ends[:-1:3].tolist(), ends[2::3].tolist(), strict=True):
        power = 10.0 ** math.floor(math.log10((high - low) or 1))
        multiples = (math.ceil(low / (x * power)) * x * power for x in (10, 5, 2, 1))
        tick = next((x for x in multiples if x <= high), low)
        ticks[tick] = f"{tick:,.8g}".replace("-", "−")
    return ticks


def _score_chart(scores: Array, threshold: Threshold) -> Chart:
    """The axis is linear among in-distribution scores and logarithmic far from them, where others
    can be thousands of times as large. The threshold is an edge between two bins."""
    normal, cut = threshold.scores.double().cpu().numpy(), threshold.score
    low, centre, high = np.quantile(normal, [0.05, 0.5, 0.95])
    unit = float(high - low) or 1.0

    def squeeze(values: Any) -> Array:
        return np.asarray(np.arcsinh((values - centre) / unit))

    ends = squeeze(np.concatenate([np.quantile(x, [0.001, 0.999]) for x in (normal, scores)]))
    bins = int(np.clip(2 * math.sqrt(min(len(normal), len(scores))), 24, _BINS))
    width, origin = (float(np.ptp(ends)) or 1.0) / bins, float(squeeze(cut))
    below = max(1, math.ceil((origin - ends.min()) / width))
    above = max(3, math.ceil((ends.max() - origin) / width))
    edges = centre + unit * np.sinh(origin + width * np.arange(-below, above + 1))
    edges[below] = cut

    def shares(values: Array) -> Array:
        return np.bincount(np.searchsorted(edges[1:-1], values), None, len(edges) - 1) / len(values)

    before, now = shares(normal), shares(scores)
    chart = Chart(
        "Scores of these inputs and of the calibration data",
        Axis("Score (higher is more unknown)", edges[0], edges[-1], _round_ticks(edges), squeeze),
        Axis.linear("Share of inputs", 0, max(before.max(), now.max()), ".0%"),
    )
    chart.area(edges.repeat(2)[1:-1], before.repeat(2), "normal")
    chart.bars(edges[: below + 1], now[:below], "known pale")
    chart.bars(edges[below:], now[below:], "unknown pale")
    chart.line(edges.repeat(2)[1:-1], before.repeat(2), "normal thin")
    chart.upright(cut, "Threshold")
    chart.legend = {"Calibration data": "normal", "Known": "known", "Unknown": "unknown"}
    return chart
