"""What every detector is."""

from typing import ClassVar, Self

from torch import Tensor

from shiftguard.core import Ragged, Reference, Signals
from shiftguard.errors import UnsoundError
from shiftguard.models import Need, TappedModel
from shiftguard.parts import Method, Registry


class Detector(Method):
    """Scores each row by itself; higher means more unknown."""

    role = "detector"
    needs_head: ClassVar[bool] = True  # with classes that exclude each other
    extra_passes: ClassVar[bool] = False  # `compare` runs these only on request

    def check(self, model: TappedModel) -> None:
        """Refuses, with an UnsoundError, a model that the method cannot serve."""
        if self.needs_head:
            model.softmax_head(self.name)

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        """What the method wants in `Signals.extras`. It may be asked before a probe exists."""
        return ()

    def wishes(self, model: TappedModel) -> tuple[Need, ...]:
        """What it can do without. `fit` gathers these for a small corpus that has no labels."""
        return ()

    def fit(self, data: Reference) -> Self:
        return self

    def forward(self, signals: Signals) -> Tensor:
        """[rows]. Pure tensor code, so that it can be exported."""
        raise NotImplementedError

    @property
    def explains(self) -> bool:
        return False

    def explain(self, signals: Signals) -> Ragged:
        """What each token of the input adds to its row's score, if the detector `explains`."""
        raise NotImplementedError


registry = Registry(Detector)


def has_negative_features(data: Reference, rows: int = 256) -> bool:
    return bool(data.sample(rows).map(lambda signals: signals.features.amin(1)).min() < 0)


def require_non_negative(data: Reference, method: str) -> None:
    if has_negative_features(data):
        raise UnsoundError(
            f"{method} assumes non-negative features, as after a ReLU, and this model's are "
            "signed. Choose another detector, such as auto or mahalanobis++."
        )
