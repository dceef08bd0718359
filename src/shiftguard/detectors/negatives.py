"""Which detectors read a zero-shot classifier's negative names."""

from collections.abc import Iterable

from shiftguard.detectors.auto.detector import AutoDetector
from shiftguard.detectors.base import Detector
from shiftguard.detectors.mcm import MCM
from shiftguard.errors import require


def require_read(negatives: object, detectors: Iterable[Detector | None]) -> None:
    require(
        negatives is None or any(isinstance(x, AutoDetector | MCM) for x in detectors),
        "Only the detectors auto and mcm read negatives=. Choose one of them, or leave these out.",
    )
