"""What `fit` and `check` print."""

from pathlib import Path

from shiftguard.cli import display
from shiftguard.data import Source
from shiftguard.guard.guard import Guard
from shiftguard.guard.review.advice import Invocation, crowding, next_steps
from shiftguard.guard.review.findings import Findings
from shiftguard.guard.review.tally import Tally
from shiftguard.modalities import Images
from shiftguard.modalities.image.values import ValueRange
from shiftguard.modalities.text.explanation import as_text
from shiftguard.models.dual_encoder import is_zero_shot
from shiftguard.models.encoder import suggested_encoder


def describe(guard: Guard) -> list[tuple[str, object]]:
    model, fitted, rows = guard.model, guard.fitted, guard.fitted.rows
    head = "none"
    if model.logit_task:
        place = (
            "a probe" if model.probe else (model.site.path if model.site and model.head else None)
        )
        place = "zero-shot" if is_zero_shot(model.module) else place
        kind = "the model itself" if model.head else "not linear"
        head = f"{place or kind}, {model.logit_count:,} classes"
    facts: list[tuple[str, object]] = [
        ("Model", model.title),
        ("Head", head),
    ]
    if model.encoder:
        facts.append(("Encoder", model.encoder.title))
    if guard.agreement:
        facts.append(("int8", guard.agreement))
    if rows:
        counts = {
            "for fitting": rows.fitting,
            "for the threshold": rows.calibration,
            "groups among those": rows.groups if rows.groups != rows.calibration else 0,
            "frequent inputs": rows.frequent,
            "outliers": rows.outliers,
            "duplicates left out": rows.duplicates,
            "unusable": rows.skipped,
        }
        facts.append(("Rows", ", ".join(f"{n:,} {use}" for use, n in counts.items() if n)))
    if isinstance(model.modality, Images) and model.modality.value_range:
        span = ValueRange(*model.modality.value_range)
        facts.append(("Black to white", f"{span} ({span.origin}), in images of more than 8 bits"))
    if guard.detector:
        facts.append(("Detector", guard.detector))
        facts += [("", reason) for reason in getattr(guard.detector, "reasons", ())]
        facts.append(("Promise", f"{fitted.promise} (p-value up to {guard.p_threshold:.3g})"))
    if guard.accuracy:
        facts.append(("Accuracy", guard.accuracy))
    if guard.adapter:
        facts.append(("Adapter", guard.adapter))
    if guard.detector and (encoder := suggested_encoder(model)):
        reason = "A model with so few classes is often blind to what lies outside them."
        facts.append(("To catch more", f"{reason} Try --encoder {encoder}"))
    return facts


def summarise(findings: Findings, tally: Tally, source: Source, invocation: Invocation) -> None:
    guard, accuracy = findings.guard, findings.accuracy
    facts: list[tuple[str, object]] = []
    if guard.detector:
        share = tally.unknown / tally.rows
        display.say(f"{tally.unknown:,} of {tally.rows:,} inputs are unknown ({share:.1%})", "bold")
        facts.append(("On normal data", guard.fitted.promise))
    else:
        display.say(f"Labelled {tally.rows:,} inputs", "bold")
    if guard.drift:
        facts.append(("Drift", guard.drift))
    if crowded := crowding(guard, tally):
        facts.append(("Classes", crowded))
    if accuracy:
        facts.append(("Accuracy", accuracy))
        facts += [("", source.label_hint)] if source.label_hint else []
    for at, action in enumerate(guard.adapter.actions if guard.adapter else ()):
        facts.append(("" if at else "Adapter", action))
    if tally.uncalibrated:
        facts.append(
            (
                "Outside that promise",
                f"{tally.uncalibrated:,} rows, by drift, adaptation, their classes or length",
            )
        )
    if tally.errors:
        facts.append(("Could not be judged", f"{tally.errors:,}; the first is {tally.first_error}"))
    display.facts(facts)
    if flagged := [row for row in tally.most_unknown()[:5] if row.unknown]:
        columns = {
            "Most unknown": [
                row.text[:80] if row.text else Path(row.source).name for row in flagged
            ],
            "The model's answer": [(row.label_name or "").split(",")[0] for row in flagged],
            "Because of": [as_text(row.explanation or []) for row in flagged],
            "p-value": [f"{row.p_value:.2g}" for row in flagged],
        }
        columns = {name: cells for name, cells in columns.items() if any(cells)}
        display.table(list(columns), zip(*columns.values(), strict=True))
    for step in next_steps(findings, tally, invocation):
        display.say(step.text)
        if step.command:
            display.say(f"  {step.command}", "bold")
