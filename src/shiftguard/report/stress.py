"""The report of `stress`."""

from typing import NamedTuple

import numpy as np
import scipy

from shiftguard.evaluation.diagnostics import Alignment
from shiftguard.evaluation.stress.diagnosis import Diagnosis
from shiftguard.evaluation.stress.headline import headline, ranked
from shiftguard.evaluation.stress.outcomes import UNADAPTED, StressResult
from shiftguard.evaluation.stress.shifts import CLEAN
from shiftguard.pages.charts import THIRD, Array, Axis, Chart, series
from shiftguard.pages.page import render

_NOTICEABLE = 0.005  # of accuracy
_CURVE_POINTS = 240
_STEADY_ROWS = 32  # smoothed over fewer, chance would look like a trend
_ALIGNMENTS = 6
_GROUPS = {
    "correct": ("Right answers", "known"),
    "wrong, true class": ("Wrong: to the true class", "unknown"),
    "wrong, predicted class": ("Wrong: to the predicted class", "series-2"),
}


class HeatMap(NamedTuple):
    """Each row ends with the mean over the shifts, if there are several."""

    stream: str
    columns: list[str]
    unadapted: Array
    gains: dict[str, Array]


def stress_page(result: StressResult) -> str:
    """Renders each adapter's gain and harm, accuracy along the stream, and any diagnostics.

    Args:
        result: What `stress` returned.

    Returns:
        One self-contained HTML page.
    """
    diagnoses = result.diagnoses if result.shows_diagnostics else {}
    return render(
        __package__,
        "stress.html",
        result=result,
        answer=headline(result),
        harm=_worst_harm(result),
        maps=[_heat_map(result, stream) for stream in result.streams],
        over_time=_accuracy_chart(result),
        decompositions={k: x.decomposition for k, x in diagnoses.items() if x.decomposition},
        alignments=_alignment_charts(diagnoses),
        alignment_legend=dict(_GROUPS.values()),
    )


def _worst_harm(result: StressResult) -> dict[str, object] | None:
    ran = [x for x in result.records() if not x["error"]]
    losses = [x | {"loss": x["unadapted_accuracy"] - x["accuracy"]} for x in ran]
    worst = max(losses, key=lambda record: record["loss"])
    return worst if worst["loss"] >= _NOTICEABLE else None


def _heat_map(result: StressResult, stream: str) -> HeatMap:
    shifts: list[str | None] = [*result.shifts]
    if len(set(shifts) - {CLEAN}) > 1:
        shifts.append(None)
    names = ranked(result, stream)
    rows = {name: np.array([result.mean(name, stream, x) for x in shifts]) for name in names}
    unadapted = rows.pop(UNADAPTED)
    gains = {name: row - unadapted for name, row in rows.items()}
    return HeatMap(stream, [x or "Mean, shifted" for x in shifts], unadapted, gains)


def _accuracy_chart(result: StressResult) -> tuple[str, Chart]:
    """The shifts of one stream end to end, each smoothed by itself."""
    stream = "continual" if "continual" in result.streams else result.streams[0]
    parts = result.select(UNADAPTED, stream)
    if stream == "continual":
        parts.sort(key=lambda part: int(part.position[0]))
    starts = np.cumsum([0, *(len(part.correct) for part in parts)])
    adapters = [name for name in ranked(result, stream) if name != UNADAPTED]
    styles = {UNADAPTED: "ink"} | series(adapters)
    room = 120 // len(parts)  # characters for each name
    names = [x.shift if len(x.shift) <= room else f"{x.shift[: room - 1]}…" for x in parts]
    ticks = dict(zip((starts[:-1] + starts[1:]) / 2, names, strict=True))
    x = Axis(f"Rows in the order of the stream: {starts[-1]:,} in all", 0, starts[-1], ticks)
    chart = Chart("Accuracy over time", x, Axis.linear("Accuracy", 0, 1, ".0%"), height=320)
    chart.legend = {"unadapted" if k == UNADAPTED else k: style for k, style in styles.items()}
    for start, part in zip(starts, parts, strict=False):
        chart.upright(start, style="grid")
        for name, style in reversed(styles.items()):
            for outcome in result.select(name, stream, part.shift):
                rows, accuracy = _smoothed(outcome.correct.double().numpy(), len(parts))
                chart.line(start + rows, accuracy, style, name)
    return stream, chart


def _smoothed(correct: Array, parts: int) -> tuple[Array, Array]:
    chunks = np.array_split(correct, min(len(correct), max(8, _CURVE_POINTS // parts)))
    means = np.array([chunk.mean() for chunk in chunks])
    width = len(means) * max(1 / 8, _STEADY_ROWS / len(correct))
    return np.linspace(0, len(correct), len(means)), scipy.ndimage.gaussian_filter1d(means, width)


def _alignment_charts(diagnoses: dict[str, Diagnosis]) -> dict[str, Chart]:
    """Clean data, and then the shifts that cost most, on one scale."""
    alignments = {name: x.alignment for name, x in diagnoses.items() if x.alignment}
    if not alignments:
        return {}
    order = sorted(alignments, key=lambda x: (x != CLEAN, int(alignments[x].correct.sum())))
    shown = {name: alignments[name] for name in order[:_ALIGNMENTS]}
    distances = np.concatenate([[*x.true.tolist(), *x.predicted.tolist()] for x in shown.values()])
    x = Axis.linear("Distance to the class's weights", distances.min(), distances.max(), ".3g")
    return {name: _alignment_chart(name, alignment, x) for name, alignment in shown.items()}


def _alignment_chart(shift: str, alignment: Alignment, x: Axis) -> Chart:
    edges = np.linspace(x.low, x.high, 81)
    curves = {
        name: scipy.ndimage.gaussian_filter1d(
            np.histogram(values.numpy(), edges)[0].astype(float), 2.5
        )
        for name, values in alignment.groups().items()
        if len(values)
    }
    y = Axis("", 0, max(curve.max() for curve in curves.values()) or 1, {})
    chart = Chart(f"Alignment distances under {shift}", x, y, THIRD, 160)
    for name, curve in curves.items():
        chart.area((edges[1:] + edges[:-1]) / 2, curve, _GROUPS[name][1])
        chart.line((edges[1:] + edges[:-1]) / 2, curve, f"{_GROUPS[name][1]} thin")
    return chart
