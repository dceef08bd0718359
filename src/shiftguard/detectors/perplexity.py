"""A generator's perplexity."""

from typing import Self

from torch import Tensor

from shiftguard.core import Ragged, Reference, Signals
from shiftguard.core.stats.segments import row_means
from shiftguard.detectors._shared.tokens import Side
from shiftguard.detectors.base import Detector
from shiftguard.errors import UnsoundError
from shiftguard.models import Need, TappedModel
from shiftguard.models.generation import GivenSurprisal, InputSurprisal, OutputSurprisal, generator
from shiftguard.parts import Count, fitted


class Perplexity(Detector):
    """The log of a generator's perplexity.

    A baseline in Hofmann et al., "AP-OOD: Attention Pooling for Out-of-Distribution Detection",
    arXiv 2602.06031. For L tokens y:

        s = −(1/L) Σ_t log P(y_t | y_<t, x)

    Args:
        side: Whether y is the "input" itself or the "output": the response that a row brings, or
            else the greedy one. The default, None, is the output, but the input for a decoder-only
            model whose rows are no pairs.
        max_tokens: The most tokens generated, on the output side. Default 64.

    Raises:
        UnsoundError: The model does not generate text, or has an encoder and `side` is "input".
    """

    name = "perplexity"
    needs_head = False
    extra_passes = True
    side: Side | None = None
    max_tokens: Count = 64

    reads_input: bool = fitted(False)

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        has_encoder = generator(model, self.name).config.is_encoder_decoder
        if has_encoder and self.side == "input":
            raise UnsoundError(
                'perplexity: an encoder gives its input no probability. Pass side="output".'
            )
        if self.side is None and not has_encoder:
            return (GivenSurprisal(OutputSurprisal(self.max_tokens)),)
        return (self._need(self.side == "input"),)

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
