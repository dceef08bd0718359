"""What happened in a stream, and what to do next, for the page and for `check`'s summary."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shiftguard.data.reviews.words import HOW_TO_REVIEW
from shiftguard.guard.base import BaseGuard
from shiftguard.guard.review.findings import Findings
from shiftguard.guard.review.tally import Tally

_LOST_ACCURACY = 0.1


class Step(NamedTuple):
    text: str
    command: str = ""


@dataclass(frozen=True)
class Invocation:
    """How `check` was called, so that the next command can be pasted."""

    guard: Path
    data: Path
    verdicts: Path | None
    loading: tuple[str, ...] = ()  # the options that every command needs to open this guard
    reading: tuple[str, ...] = ()

    def line(self, command: str, *arguments: object) -> str:
        """A path that starts with a hyphen would pass for an option."""
        given = (self.guard, *arguments)
        words = (f"./{x}" if isinstance(x, Path) and str(x)[0] == "-" else str(x) for x in given)
        return shlex.join(["shiftguard", command, *words, *self.loading])


def crowding(guard: BaseGuard, tally: Tally) -> str | None:
    """Where one class takes far more of the answers than it usually does."""
    if not (tally.predicted and guard.classes):
        return None
    (label, count), rows = tally.predicted.most_common(1)[0], tally.predicted.total()
    counts = guard.fitted.drift.class_counts if guard.fitted.drift else None
    if counts is None or label >= len(counts):
        return None
    usual = float(counts[label] / counts.sum())
    if count < 10 or count / rows < max(0.3, usual + 0.2):
        return None
    name = guard.classes[label].split(",")[0][:80]
    return f"{count:,} of {rows:,} are called {name}, against {usual:.0%} of normal data."


def next_steps(findings: Findings, tally: Tally, given: Invocation | None) -> list[Step]:
    """With commands after `check`, and otherwise with Python."""

    def either(python: str, *command: object) -> str:
        return given.line(str(command[0]), *command[1:]) if given else python

    guard = findings.guard
    drift, flagged, steps = guard.drift, tally.unknown - tally.errors, []
    kind = drift.kind if drift and drift.alarm else None
    if kind == "frozen":
        steps.append(Step("One input keeps coming, so look at its source first."))
    if not guard.detector or flagged <= 0:
        return steps
    if not kind and flagged <= guard.fitted.promise.false_alarms * tally.rows:
        rate = f"{guard.fitted.promise.false_alarms / 2:g}"
        fewer = either(f"guard.calibrate(false_alarms={rate})", "calibrate", "--false-alarms", rate)
        if guard.fitted.threshold and guard.fitted.threshold.rank > 3:
            steps.append(
                Step("Normal data gives as many flags. To get fewer, lower the rate.", fewer)
            )
    now, usual = (x.overall if x else None for x in (findings.accuracy, guard.accuracy))
    failing = now is not None and usual is not None and now < usual - _LOST_ACCURACY
    inspects = guard.detector.has_heatmap and usual is None  # so its classes mean nothing
    adaptable = guard.classes and not (guard.adapter or inspects)
    if kind == "shift" and adaptable and (failing or now is None):
        text = "The model has lost accuracy." if failing else "The model may have lost accuracy."
        again = "shiftguard fit ... --adapter auto" if given else 'sg.Guard(..., adapter="auto")'
        steps.append(Step(f"{text} To let it adapt, fit the guard again with the adapter.", again))
    if kind == "shift" and not failing:
        again = either(
            "guard.calibrate(sample)", "calibrate", "SAMPLE", *(given.reading if given else ())
        )
        text = "If the model is still right on such inputs, calibrate on a random sample of them."
        if inspects:
            text = "If the camera or the light has changed, fit again on new good parts."
        steps.append(Step(text) if inspects else Step(text, again))
    if not guard.fitted.retained:
        return [*steps, Step("This guard is of format 1. Fit it again, so that it can be updated.")]
    if given is None:
        teach = 'table = review.to_pandas()\ntable["review"] = ...\n'
        if any(x.source.isdigit() and not isinstance(x.item, str) for x in findings.sample):
            teach += 'table["image"] = list(inputs)\n'  # no file holds them
        teach += "guard.update(table)"
        return [*steps, Step(f"Review flagged rows. {HOW_TO_REVIEW} Then teach the guard.", teach)]
    verdicts = given.verdicts or Path("verdicts.csv")
    if not given.verdicts:
        write = given.line("check", given.data, "-o", verdicts, *given.reading)
        steps.append(Step("Write the verdicts to a file.", write))
    text = f"Review flagged rows in {verdicts.name}. {HOW_TO_REVIEW} Then teach the guard."
    column = (word for word in given.reading if word.startswith(("--input-c", "--pair-c")))
    return [*steps, Step(text, given.line("update", verdicts, *column))]
