"""A generator's sampled entropy: one of AP-OOD's baselines in arXiv 2602.06031."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shiftguard.core import Column, Signals
from shiftguard.core.stats.segments import row_sums
from shiftguard.detectors.base import Detector
from shiftguard.models import Need, Run, TappedModel
from shiftguard.models.generation import generator, write
from shiftguard.parts import Count

_PROMPT_TOKENS_AT_ONCE = 8192  # over all samples, each of which has its own attention cache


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
