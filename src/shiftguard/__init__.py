"""Flag unknown inputs and adapt to shifted ones, with the PyTorch model you already have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shiftguard.errors import ShiftguardError, UnsoundError

if TYPE_CHECKING:
    from shiftguard import adapters, detectors
    from shiftguard.core import Signals
    from shiftguard.data import Data
    from shiftguard.evaluation.compare.comparison import compare
    from shiftguard.evaluation.stress.stressing import stress
    from shiftguard.guard.adapted import adapt
    from shiftguard.guard.guard import Guard
    from shiftguard.guard.loading import load
    from shiftguard.guard.review.review import Review
    from shiftguard.guard.verdict import Verdict
    from shiftguard.modalities.text.rows import Pair

__all__ = [
    "Data",
    "Guard",
    "Pair",
    "Review",
    "ShiftguardError",
    "Signals",
    "UnsoundError",
    "Verdict",
    "adapt",
    "adapters",
    "compare",
    "detectors",
    "load",
    "stress",
]

# Names resolve on first use, so that `shiftguard --help` does not wait for torch.
_HOMES = {
    "Data": "data",
    "Guard": "guard.guard",
    "Pair": "modalities.text.rows",
    "Review": "guard.review.review",
    "Signals": "core.signals",
    "Verdict": "guard.verdict",
    "adapt": "guard.adapted",
    "compare": "evaluation.compare.comparison",
    "load": "guard.loading",
    "stress": "evaluation.stress.stressing",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"shiftguard.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"shiftguard.{name}")
    raise AttributeError(f"module 'shiftguard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
