"""The flagged rows in their clusters, with what they share and their nearest normal rows."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from shiftguard.feedback.clusters import NONE
from shiftguard.guard.base import BaseGuard
from shiftguard.guard.review.causes import causes, telling_words
from shiftguard.guard.review.findings import Findings, Sampled
from shiftguard.guard.review.gallery import Example, example
from shiftguard.guard.review.tally import Outlier

SHOWN_GROUPS, _SHOWN_ROWS = 6, 4
_WORD = re.compile(r"[^\W\d_]{4,}")


class Case(NamedTuple):
    flagged: Example
    causes: list[tuple[str, float]]
    neighbours: list[Example]


class Group(NamedTuple):
    cluster: int
    rows: int
    called: tuple[str, int] | None  # the commonest answer, and its rows
    words: list[str]
    cases: list[Case]


def groups(findings: Findings) -> list[Group]:
    """The largest clusters, and last the rows that are in none."""
    guard, clusters, (_, labels, _) = findings.guard, findings.clusters, findings.flagged
    sample, found = sorted(findings.sample, reverse=True), []
    members = {
        number: [row for row in sample if clusters[row.flag] == number]
        for number in (*range(SHOWN_GROUPS), NONE)
        if (clusters == number).any()
    }
    cases = _cases(findings, [row for rows in members.values() for row in rows[:_SHOWN_ROWS]])
    for number, rows in members.items():
        answers = labels[clusters == number]
        label = int(answers.mode().values)
        called = (
            (guard.classes[label], int((answers == label).sum()))
            if guard.classes and label >= 0
            else None
        )
        texts = guard.model.modality.texts([row.item for row in rows]) if number != NONE else None
        shown = [cases[row.flag] for row in rows[:_SHOWN_ROWS]]
        found.append(Group(number, len(answers), called, _shared_words(texts or []), shown))
    return found


def _shared_words(texts: Sequence[str | None]) -> list[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    words = (
        sorted(set(_WORD.findall(text[:2000].lower())) - ENGLISH_STOP_WORDS)
        for text in texts
        if text
    )
    counts = Counter(word for found in words for word in found)
    return [word for word, count in counts.most_common(4) if count >= max(2, len(texts) / 4)]


def _cases(findings: Findings, rows: list[Sampled]) -> dict[int, Case]:
    if not rows:
        return {}
    guard, (positions, labels, p_values) = findings.guard, findings.flagged
    neighbours = findings.neighbours([row.flag for row in rows])
    normal = _normal_examples(guard, {x for found in neighbours for x in found})
    cases = {}
    for row, near in zip(rows, neighbours, strict=True):
        at, label, p_value = (x[row.flag].item() for x in (positions, labels, p_values))
        why = row.explanation or telling_words(guard, row.item)
        shown = _example(guard, row.source, row.item, int(label), at, p_value, why, row.heatmap)
        cases[row.flag] = Case(shown, causes(guard, row.item), [normal[x] for x in near])
    return cases


def _example(
    guard: BaseGuard,
    source: str,
    item: Any,
    label: int,
    at: Any = 0,
    p_value: float = 1,
    why: Any = None,
    heatmap: Any = None,
) -> Example:
    modality = guard.model.modality
    name = guard.classes[label] if guard.classes and "label" in guard.model.answers else None
    text = (modality.texts([item]) or [None])[0]
    return example(Outlier(0, at, source, text, name, p_value, True, why, heatmap), item, modality)


def _normal_examples(guard: BaseGuard, wanted: set[int]) -> dict[int, Example]:
    """One whose input is gone is shown by its name and its class."""
    examples, first, retained = {}, 0, guard.fitted.retained
    for kept, references in retained.known() if retained else ():
        rows = [x - first for x in wanted if 0 <= x - first < len(kept)]
        items, names = references.read(rows, guard.model.modality), references.names()
        for row in rows:
            examples[first + row] = _example(
                guard, names[row], items.get(row), int(kept.labels[row])
            )
        first += len(kept)
    return examples
