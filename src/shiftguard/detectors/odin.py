"""ODIN."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from shiftguard.core import Column, Signals
from shiftguard.core.stats.precision import precise
from shiftguard.detectors._shared.perturbation import (
    input_gradient,
    require_continuous,
    signals_after,
)
from shiftguard.detectors.base import Detector
from shiftguard.detectors.msp import log_odds_against
from shiftguard.models import Need, Run, TappedModel
from shiftguard.parts import NonNegative, Positive


@dataclass(frozen=True)
class OdinLogits(Need):
    uses_logits = True
    temperature: float
    epsilon: float

    def read(self, run: Run) -> Mapping[str, Column]:
        slope = input_gradient(run, lambda z: (z / self.temperature).log_softmax(1), "odin")
        return {str(self): signals_after(run, self.epsilon * slope.sign()).z}


class ODIN(Detector):
    """ODIN: the softmax at a high temperature, after a step that raises the confidence.

    Liang, Li and Srikant, "Enhancing The Reliability of Out-of-distribution Image Detection in
    Neural Networks", arXiv 1706.02690.

        x' = x + ε·sign ∇ log softmax(z / T)_ŷ        s = −max softmax(z(x') / T), as log odds

    It costs a backward and a second forward pass.

    Args:
        temperature: T. Default 1000.
        epsilon: ε, in the model's input units. The default, 0.006, is the paper's 0.0014 over a
            standard deviation of 0.23.

    Raises:
        UnsoundError: The inputs are token ids.
    """

    name = "odin"
    needs_weights = False
    extra_passes = True
    temperature: Positive = 1000.0
    epsilon: NonNegative = 0.006

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        require_continuous(model.modality.continuous, self.name)
        return (OdinLogits(self.temperature, self.epsilon),)

    def forward(self, signals: Signals) -> Tensor:
        logits = signals.dense(str(OdinLogits(self.temperature, self.epsilon)))
        # At such a temperature the classes differ in the fourth digit.
        return log_odds_against(precise(logits) / self.temperature).to(logits.dtype)
