"""Which token states a detector works on."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import torch

from shiftguard.core import Ragged, Reference, Signals, widen
from shiftguard.core.stats.segments import row_groups
from shiftguard.detectors.base import Detector
from shiftguard.errors import UnsoundError
from shiftguard.models import Need, TappedModel
from shiftguard.models.generation import OutputTokens, generator
from shiftguard.models.patches import ImageTokens
from shiftguard.models.tokens import InputTokens, Layer, token_layer
from shiftguard.parts import Count

Side = Literal["input", "output"]
_TOKENS_AT_ONCE = 4096  # their intermediate results stay in a CPU's cache
_TOKENS_AT_ONCE_ON_GPU = 65536


@dataclass(frozen=True)
class TokenSource:
    side: Side
    layer: Layer
    max_tokens: int

    @property
    def key(self) -> str:
        limit = f", up to {self.max_tokens}" if self.side == "output" else ""
        return f"{self.side} tokens of layer {self.layer!r}{limit}"

    def need(self, model: TappedModel, method: str, whole_image: bool = False) -> Need:
        if self.side == "input":
            kind = ImageTokens if whole_image and not model.modality.few_tokens else InputTokens
            return kind(self.key, token_layer(model, self.layer, method))
        generator(model, f"{method} on the output side")
        path = token_layer(model, self.layer, method, decoder=True)
        return OutputTokens(self.key, path, self.max_tokens)

    def groups(self, signals: Signals) -> Iterator[Ragged]:
        """The states of a few rows at a time, in order, in float32 or wider."""
        tokens = signals.ragged(self.key)
        if torch.compiler.is_compiling():
            yield replace(tokens, values=widen(tokens.values))
            return
        size = _TOKENS_AT_ONCE if tokens.values.is_cpu else _TOKENS_AT_ONCE_ON_GPU
        for group in row_groups(tokens, size):
            yield replace(group, values=widen(group.values))

    def corpus(self, data: Reference) -> Iterator[Ragged]:
        for signals, _ in data.chunks():
            for tokens in self.groups(signals):
                if not tokens.values.sum().isfinite():
                    raise UnsoundError(
                        f"The {self.key} are not finite for some rows. Run the model in bfloat16 "
                        "or float32, and give each row a token."
                    )
                yield tokens


class TokenDetector(Detector):
    needs_head = False
    _: KW_ONLY
    side: Side = "input"
    layer: Layer = None
    max_tokens: Count = 64  # to generate, on the output side

    @property
    def source(self) -> TokenSource:
        return TokenSource(self.side, self.layer, self.max_tokens)

    @property
    def extra_passes(self) -> bool:  # type: ignore[override]
        return self.side == "output"

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        return (self.source.need(model, self.name),)
