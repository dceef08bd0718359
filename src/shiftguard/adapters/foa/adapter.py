"""FOA."""

from dataclasses import replace
from typing import Annotated

import pydantic
import torch
from torch import Tensor

from shiftguard.adapters._shared.forked import ForkAdapter, Seed
from shiftguard.adapters._shared.terms import entropy
from shiftguard.adapters.base import Feed, Normal, State
from shiftguard.adapters.foa import evolution
from shiftguard.adapters.foa.prompts import Prompted
from shiftguard.core import Signals, widen
from shiftguard.errors import require
from shiftguard.models import TappedModel
from shiftguard.parts import Count, NonNegative, Positive, fitted, streaming


class Foa(ForkAdapter):
    """FOA: searches for a ViT's prompt tokens with an evolution strategy, and no gradient.

    Niu et al., "Test-Time Model Adaptation with Only Forward Passes", arXiv 2404.01650. With φ the
    class token after every block, for a batch of B rows:

        loss = Σ H + λ·(B / 64)·(‖mean φ − mean_source‖² + ‖std φ − std_source‖²)

    The best prompt answers, and its features are moved back by the stream's mean shift. The model
    without a prompt is the first candidate to beat. It needs in-distribution data.

    Args:
        prompts: The number of extra tokens. Default 3.
        population: The candidates for each batch, at one forward pass each. Default 27.
        step_size: The search's first step size. Default 1.
        discrepancy_weight: λ. Default 0.4.
        source_rows: The most in-distribution rows that φ is measured on. Default 2,000.
        seed: Of its random draws. The global generator is never used. Default 0.

    Raises:
        UnsoundError: The model is no plain ViT of timm, transformers or torchvision with a linear
            head, or the stream starts with a single row.
        ShiftguardError: There are fewer than two in-distribution rows.
    """

    name = "foa"
    needs_held_out = True
    prompts: Count = 3
    population: Annotated[int, pydantic.Field(ge=2)] = 27
    step_size: Positive = 1.0
    discrepancy_weight: NonNegative = 0.4
    source_rows: Annotated[int, pydantic.Field(ge=2)] = 2000
    seed: Seed = 0

    source_moments: Tensor = fitted()  # [2, width of φ]: the mean and the standard deviation
    search: State | None = streaming()
    best: Tensor | None = streaming()
    stream_mean: Tensor | None = streaming()

    def bind(self, model: TappedModel) -> None:
        self.head_weight = model.softmax_head(self.name).weight
        self.network = Prompted(model, self.name)

    @property
    def input_rows(self) -> int:
        return self.source_rows

    def fit(self, normal: Normal) -> None:
        parts = [x.dense("class_tokens")[x.finite()] for x in map(self.network, normal.inputs)]
        require(sum(map(len, parts)) > 1, "foa needs at least two rows of normal data.")
        self.source_moments = _moments(torch.cat(parts))

    def forward(self, feed: Feed) -> Signals:
        alone = not self.frozen and self.is_lone_row(len(feed.inputs))
        signals, past = self.network(feed.inputs, self.best), self.stream_mean
        if not self.frozen:
            if not alone and (rows := feed.may_learn(signals)).sum() > 1:
                signals = self._search(feed, signals, rows)
            self.steps += 1
        if past is None:
            return replace(signals, extras={})
        shift = (self.source_moments[0, -len(past) :] - past).to(signals.features.dtype)
        logits = signals.z + self.head_weight @ shift
        return Signals(signals.features + shift, logits, output=signals.output)

    def _search(self, feed: Feed, answer: Signals, rows: Tensor) -> Signals:
        """One generation. `answer` is that of the best prompt so far, which competes too."""
        origin = widen(answer.features.new_zeros(self.prompts * self.network.width))
        search = self.search or evolution.start(origin, self.step_size)
        draws = self.random(self.seed).standard_normal((self.population, len(origin)))
        noise = search["mean"].new_tensor(draws)
        losses, means = [self._loss(answer[rows])], [answer.features[rows].mean(0)]
        for prompt in evolution.propose(search, noise):
            signals = self.network(feed.inputs, prompt)
            loss = self._loss(signals[rows])
            if loss < min(losses):
                answer, self.best = signals, prompt.clone()
            losses.append(loss)
            means.append(signals.features[rows].mean(0))
        self.search = evolution.advance(search, noise, noise.new_tensor(losses[1:]))
        mean, past = torch.stack(means).nanmean(0), self.stream_mean
        self.stream_mean = mean if past is None else 0.9 * past + 0.1 * mean
        return answer

    def _loss(self, signals: Signals) -> float:
        gap = (_moments(signals.dense("class_tokens")) - self.source_moments).square().sum()
        loss = entropy(signals.z).sum() + self.discrepancy_weight * len(signals) / 64 * gap
        return float(loss.nan_to_num(torch.inf))


def _moments(values: Tensor) -> Tensor:
    return torch.stack([values.mean(0), values.std(0)])
