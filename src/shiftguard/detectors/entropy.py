"""A generator's sampled entropy."""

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
    """The entropy of a generator's outputs, estimated from samples.

    A baseline in Hofmann et al., "AP-OOD: Attention Pooling for Out-of-Distribution Detection",
    arXiv 2602.06031. For sampled outputs of log-probability g_i and length L_i:

        s = −Σ softmax(g)_i·g_i / L_i

    Args:
        samples: The outputs drawn for each row. Default 10.
        max_tokens: The most tokens generated for each output. Default 64.

    Raises:
        UnsoundError: The model does not generate text.
    """

    name = "entropy"
    needs_head = False
    extra_passes = True
    samples: Count = 10
    max_tokens: Count = 64

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        generator(model, self.name)
        return (SampledEntropy(self.samples, self.max_tokens),)

    def forward(self, signals: Signals) -> Tensor:
        return signals.dense(str(SampledEntropy(self.samples, self.max_tokens)))
