"""Shifts that are applied to a row: by name, or as the user's own function."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from shiftguard.errors import require
from shiftguard.modalities.base import OWN_SHIFTS, Modality, Shift

CLEAN = "clean"


@dataclass(frozen=True)
class OwnShift(Shift):
    """A function of one text, or of one row as the model takes it."""

    modality: Modality
    function: Callable[[Any], Any]

    def apply(self, item: Any, seed: int) -> Any:
        return self.modality.mapped(item, self.function)


def named_shifts(
    modality: Modality, names: Iterable[str] | None, severity: int
) -> dict[str, Shift]:
    """A name may carry its own severity, as in "fog:2". None gives the usual ones."""
    default, every, tuning = modality.shifts
    known = (*every, *tuning)
    shifts: dict[str, Shift] = {}
    for given in default if names is None else names:
        wanted, colon, own = str(given).strip().lower().replace("-", "_").partition(":")
        level = own if colon else str(severity)
        require(level in set("12345"), f"The severity of {given!r} must be 1 to 5, not {level}.")
        require(
            wanted in (*known, "all", CLEAN),
            f"There is no shift named {given!r} for this model. Choose from: all, "
            f"{', '.join(known)}. {OWN_SHIFTS}",
        )
        for name in {"all": every, CLEAN: ()}.get(wanted, (wanted,)):
            shifts[name + colon + own] = modality.shift(name, int(level))
    return shifts
