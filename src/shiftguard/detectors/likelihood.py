"""Detectors that ask a generator how sure it is: AP-OOD's baselines in arXiv 2602.06031."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from shiftguard.detectors.base import Detector
from shiftguard.detectors.reference import Reference
from shiftguard.detectors.token_source import Side
from shiftguard.errors import UnsoundError
from shiftguard.models import Need, Run, TappedModel
from shiftguard.models.generation import InputSurprisal, OutputSurprisal, generator, write
from shiftguard.parts import Count, fitted
from shiftguard.signals import Column, Ragged, Signals
from shiftguard.stats.segments import row_means, row_sums

_PROMPT_TOKENS_AT_ONCE = 8192  # over all samples, each of which has its own attention cache


class Perplexity(Detector):
    """The log of the perplexity of L tokens: s = −(1/L) Σ_t log P(y_t | y_<t, x)

    They are the greedy output's or, for a decoder-only model, by default the input's own.
    """

    name = "perplexity"
    needs_head = False
    extra_passes = True
    side: Side | None = None
    max_tokens: Count = 64  # to generate

    reads_input: bool = fitted(False)

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        has_encoder = generator(model, self.name).config.is_encoder_decoder
        if has_encoder and self.side == "input":
            raise UnsoundError(
                'perplexity: an encoder gives its input no probability. Pass side="output".'
            )
        return (self._need(not has_encoder and self.side != "output"),)

    def fit(self, data: Reference) -> Self:
        self.reads_input = self.side != "output" and str(InputSurprisal()) in data.first.extras
        return self

    def forward(self, signals: Signals) -> Tensor:
        return row_means(signals.ragged(str(self._need(self.reads_input))))

    @property
    def explains(self) -> bool:
        return self.reads_input

    def explain(self, signals: Signals) -> Ragged:
        return signals.ragged(str(InputSurprisal()))

    def _need(self, reads_input: bool) -> Need:
        return InputSurprisal() if reads_input else OutputSurprisal(self.max_tokens)


@dataclass(frozen=True)
class SampledEntropy(Need):
    samples: int
    max_tokens: int

    def read(self, run: Run) -> Mapping[str, Column]:
        entries, seeds = len(run.signals), range(self.samples)
        step = max(1, _PROMPT_TOKENS_AT_ONCE // run.inputs.main.numel())
        outputs = [
            write(run, self.max_tokens, seeds=seeds[at : at + step]).surprisal
            for at in seeds[::step]
        ]
        totals = torch.cat([row_sums(output) for output in outputs]).view(-1, entries)
        lengths = torch.cat([output.lengths for output in outputs]).view(-1, entries)
        return {str(self): ((-totals).softmax(0) * totals / lengths).sum(0)}


class Entropy(Detector):
    """For sampled outputs of log-probability g_i and length L_i: s = −Σ softmax(g)_i·g_i / L_i"""

    name = "entropy"
    needs_head = False
    extra_passes = True
    samples: Count = 10
    max_tokens: Count = 64  # to generate

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        generator(model, self.name)
        return (SampledEntropy(self.samples, self.max_tokens),)

    def forward(self, signals: Signals) -> Tensor:
        return signals.dense(str(SampledEntropy(self.samples, self.max_tokens)))
