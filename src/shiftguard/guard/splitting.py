"""Which rows set the threshold and which are fitted on. No group has rows on both sides."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shiftguard.calibration.groups import (
    NO_GROUP,
    Frequent,
    Groups,
    find_groups,
    first_occurrences,
    near_to,
)
from shiftguard.calibration.threshold import Promise
from shiftguard.errors import require
from shiftguard.guard.extraction import Extraction
from shiftguard.models import TappedModel

_PLENTY = 5000  # calibration rows; more would hardly move the threshold
_FEW_GROUPS = 20


@dataclass(frozen=True)
class Split:
    """Positions in the store."""

    fitting: Tensor
    calibration: Groups
    test: Groups
    frequent: Frequent

    @classmethod
    def all_for_fitting(cls, rows: Tensor) -> "Split":
        none = rows[:0]
        return cls(
            rows, Groups(none, none, none), Groups(none, none, none), Frequent(none, none, none)
        )


def grouped(
    model: TappedModel, read: Extraction, rows: Tensor, promise: Promise | None
) -> tuple[Groups, Frequent]:
    codes = torch.tensor(read.labels.codes)
    labelled = len(codes[rows].unique()) > 1
    data, given = read.view(model, rows, codes if labelled else None), read.groups[rows]
    # Where the data shows few of a model's classes, each may be no more than one video.
    shown = len(data.labels.unique())
    by_class = shown > 1 and 2 * shown >= model.logit_count
    if promise is None and len(given.unique()) < _FEW_GROUPS:  # nothing is promised for new groups
        given = torch.full_like(given, NO_GROUP)
    return find_groups(data, read.digests[rows], given, by_class, 2 * _most(promise))


def split(
    model: TappedModel,
    read: Extraction,
    held_out: Tensor,
    train: Tensor,
    promise: Promise | None,
    tested: bool,
) -> Split:
    """With `tested`, a quarter of the groups is left for measuring the threshold."""
    groups, frequent = grouped(model, read, held_out, promise)
    needed = promise.rows_needed if promise else 0
    to_fit = 0 if len(train) else max(1, needed // 2)
    kept = groups.first(max(len(groups) - len(groups) // 4, needed + to_fit)) | (not tested)
    test, groups = groups[~kept], groups[kept]
    calibration = groups[groups.first(max(needed, min(len(groups) // 2, _most(promise))), needed)]
    if promise:
        enough = calibration.worth >= needed and len(groups) - len(calibration) >= to_fit
        require(enough, too_few_groups("held_out", read, groups, promise, not len(train)))

    # The sample that was grouped may be a part of held_out, and train is not in it.
    aside = torch.cat([calibration.rows, test.rows])
    rows = torch.cat([held_out, train])
    rows = rows[first_occurrences(read.digests[rows]) & ~torch.isin(rows, aside)]
    others = rows[~torch.isin(rows, torch.cat([groups.rows, frequent.rows]))]
    if len(others) and len(calibration):
        given = read.groups
        leaks = (given[others] != NO_GROUP) & torch.isin(given[others], given[aside])
        leaks &= bool(promise)
        leaks |= near_to(read.view(model, calibration.rows), calibration, read.view(model, others))
        rows = rows[~torch.isin(rows, others[leaks])]
    return Split(rows, calibration, test, frequent)


def too_few_groups(
    name: str, read: Extraction, groups: Groups, promise: Promise, fitting: bool = False
) -> str:
    if (read.groups != NO_GROUP).any():
        what = "groups"
        other = "If new rows will come from these same groups, pass sg.Data(..., groups=False) "
        other += "(--no-groups)."
    else:
        what = "sets of copies or near-duplicates"
        other = "If these rows are independent after all, give each a group of its own."
    unequal = groups.worth < 0.8 * len(groups)
    return (
        f"The rows of {name} form {len(groups)} {what}"
        + (f", so unequal that they are worth {groups.worth:.0f} equal ones" if unequal else "")
        + f". Each counts once, and promising {promise} takes {promise.rows_needed}"
        + (", and more to fit the detector" if fitting else "")
        + f". Add others{', take fewer rows of the largest' if unequal else ''}, raise "
        f"false_alarms or lower certainty. {other}"
    )


def _most(promise: Promise | None) -> int:
    return max(_PLENTY, 4 * promise.rows_needed if promise else 0)
