"""NEO: test-time adaptation by re-centring the features (arXiv 2510.05635).

    μ = the mean feature of the stream so far, this batch included        z' = W(h − μ) + b

NEO-Continual takes a moving average, μ ← (1 − α)μ + α·h̄, from μ = 0. The paper assumes that normal
features have mean 0; given normal data, we measure that mean and keep it.
"""

from dataclasses import replace
from typing import Annotated

import pydantic
import torch
from torch import Tensor

from shiftguard.adapters.base import HeadAdapter, Normal, State
from shiftguard.core import Signals
from shiftguard.models import TappedModel
from shiftguard.parts import Share, fitted


class Neo(HeadAdapter):
    name = "neo"
    # The mean of a few rows is mostly those rows themselves: the published rule (0) answers a
    # first single row with the head's bias alone. Until this many are seen, nothing is changed.
    min_rows: Annotated[int, pydantic.Field(ge=0)] = 16

    normal_mean: Tensor | None = fitted()

    def bind(self, model: TappedModel) -> None:
        self.head = model.head or model.softmax_head(self.name)  # any linear head will do

    def fit(self, normal: Normal) -> None:
        self.normal_mean = normal.signals.mean()

    def initial_state(self) -> State:
        shift = torch.zeros_like(self.head.weight[0], dtype=torch.float64)
        return {"rows": shift.new_zeros(()), "shift": shift}

    def rate(self, new_rows: Tensor, all_rows: Tensor) -> Tensor:
        return new_rows / all_rows.clamp_min(1)

    def learn(self, state: State, signals: Signals, rows: Tensor) -> State:
        count = rows.sum().double()
        mean = torch.where(rows[:, None], signals.features, 0).double().sum(0) / count.clamp_min(1)
        shift = mean if self.normal_mean is None else mean - self.normal_mean
        seen = state["rows"] + count
        moved = state["shift"] + self.rate(count, seen) * (shift - state["shift"])
        return {"rows": seen, "shift": moved}

    def answer(self, state: State, signals: Signals) -> Signals:
        shift = (state["shift"] * (state["rows"] >= self.min_rows)).to(signals.features.dtype)
        logits = signals.z - self.head.weight @ shift
        return replace(signals, features=signals.features - shift, logits=logits)


class NeoContinual(Neo):
    name = "neo-continual"
    alpha: Share = 0.1
    # The paper's α counts per batch, so single rows would be remembered for ten rows only.
    # With this, α counts per 64 rows whatever the batch size.
    per_row: bool = False

    def rate(self, new_rows: Tensor, all_rows: Tensor) -> Tensor:
        batches = new_rows / 64 if self.per_row else new_rows.clamp_max(1)
        return 1 - (1 - self.alpha) ** batches
