"""Adapters that act inside the forward pass."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
from torch import Tensor

from shiftguard.adapters._shared.network import Network
from shiftguard.adapters.base import Adapter
from shiftguard.core import Inputs, Signals
from shiftguard.models import TappedModel
from shiftguard.parts import Count, Fraction, fitted

Seed = Annotated[int, pydantic.Field(ge=0)]


class ForkAdapter(Adapter):
    """Runs a fork of the model as `network`, which `bind` builds anew and nothing ever copies."""

    def random(self, seed: int) -> np.random.Generator:
        """This step's random numbers. They follow from its number, so there is nothing to save."""
        return np.random.default_rng([seed, self.steps])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "network"}


class BatchNormAdapter(ForkAdapter):
    """Normalises with the batch's statistics, if the model has BatchNorm layers."""

    prior: Fraction = 0.0  # the share of the source's statistics in BatchNorm; 1 leaves it alone
    min_rows: Count = 16  # the source's statistics make up for the rows that a batch lacks

    rows_interact: bool = fitted(False)

    def fork(self, model: TappedModel, layers: Sequence[str] = ()) -> None:
        self.network = Network(model, layers, self.name)
        self.rows_interact = model.rows_interact or (bool(model.batch_norms) and self.prior < 1)

    def run(self, inputs: Inputs, weights: Tensor | None = None) -> Signals:
        return self.network(inputs, weights, max(self.prior, 1 - len(inputs) / self.min_rows))

    @property
    def revision(self) -> int | None:
        return None if self.rows_interact else super().revision
