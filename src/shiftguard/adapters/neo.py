"""NEO."""

from dataclasses import replace
from typing import Annotated

import pydantic
import torch
from torch import Tensor

from shiftguard.adapters.base import HeadAdapter, Normal, State
from shiftguard.core import Signals
from shiftguard.core.stats.precision import precise
from shiftguard.models import TappedModel
from shiftguard.parts import Share, fitted


class Neo(HeadAdapter):
    """NEO: re-centres the features on the stream's mean, with no gradient and no second pass.

    Murphy et al., "NEO: No-Optimization Test-Time Adaptation through Latent Re-Centering", arXiv
    2510.05635.

        μ = the mean feature of the stream so far, this batch included        z' = W(h − μ) + b

    The paper assumes that in-distribution features have mean 0, which fails after a ReLU. Given
    in-distribution data, that mean is measured and added back.

    Args:
        min_rows: Nothing changes until this many rows are seen, since the mean of a few rows is
            mostly those rows themselves. The published rule, 0, answers a first single row with the
            bias alone. Default 16.

    Raises:
        UnsoundError: The model has no linear head.

    Examples:
        >>> import torch, shiftguard as sg
        >>> model = sg.adapt(torch.nn.Linear(8, 3), "neo", held_out=torch.randn(200, 8))
        >>> logits = model(torch.randn(64, 8) + 2)
    """

    name = "neo"
    wide_on_cpu = ("state",)
    min_rows: Annotated[int, pydantic.Field(ge=0)] = 16

    normal_mean: Tensor | None = fitted()

    def bind(self, model: TappedModel) -> None:
        self.head = model.head or model.softmax_head(self.name)  # any linear head will do

    def fit(self, normal: Normal) -> None:
        self.normal_mean = normal.signals.mean()

    def initial_state(self) -> State:
        shift = precise(torch.zeros_like(self.head.weight[0]))
        return {"rows": shift.new_zeros(()), "shift": shift}

    def rate(self, new_rows: Tensor, all_rows: Tensor) -> Tensor:
        return new_rows / all_rows.clamp_min(1)

    def learn(self, state: State, signals: Signals, rows: Tensor) -> State:
        count = rows.sum().to(state["rows"])
        mean = torch.where(rows[:, None], signals.features, 0).to(count).sum(0) / count.clamp_min(1)
        shift = mean if self.normal_mean is None else mean - self.normal_mean
        seen = state["rows"] + count
        moved = state["shift"] + self.rate(count, seen) * (shift - state["shift"])
        return {"rows": seen, "shift": moved}

    def answer(self, state: State, signals: Signals) -> Signals:
        shift = (state["shift"] * (state["rows"] >= self.min_rows)).to(signals.features.dtype)
        logits = signals.z - self.head.weight @ shift
        return replace(signals, features=signals.features - shift, logits=logits)


class NeoContinual(Neo):
    """NEO with a moving mean, for a shift that changes.

    Murphy et al., "NEO: No-Optimization Test-Time Adaptation through Latent Re-Centering", arXiv
    2510.05635. With h̄ the batch's mean feature, and from μ = 0:

        μ ← (1 − α)μ + α·h̄        z' = W(h − μ) + b

    Args:
        min_rows: As for `Neo`. Default 16.
        alpha: α. Default 0.1.
        per_row: Count α for each 64 rows. The paper counts it for each batch, so single rows are
            remembered for ten rows only. Default false.

    Raises:
        UnsoundError: The model has no linear head.
    """

    name = "neo-continual"
    alpha: Share = 0.1
    per_row: bool = False

    def rate(self, new_rows: Tensor, all_rows: Tensor) -> Tensor:
        batches = new_rows / 64 if self.per_row else new_rows.clamp_max(1)
        return 1 - (1 - self.alpha) ** batches
