"""A fitted detector inside one that changes its score."""

from torch import Tensor

from shiftguard.core import Ragged, Signals
from shiftguard.detectors.base import Detector
from shiftguard.models import Need, TappedModel


class Wrapper(Detector):
    """In all that a subclass leaves alone, it is the detector inside."""

    detector: Detector

    def __post_init__(self) -> None:
        """Its fields are no options of the user's, so they need no checks."""
        vars(self)["name"] = self.detector.name  # on the class, it would enter the registry

    def __str__(self) -> str:
        return str(self.detector)

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        return self.detector.needs(model)

    @property
    def explains(self) -> bool:
        return self.detector.explains

    def explain(self, signals: Signals) -> Ragged:
        return self.detector.explain(signals)

    @property
    def has_heatmap(self) -> bool:
        return self.detector.has_heatmap

    def heatmap(self, signals: Signals) -> Tensor:
        return self.detector.heatmap(signals)

    @property
    def extra_passes(self) -> bool:  # type: ignore[override]
        return self.detector.extra_passes
