"""AP-OOD's views of a row's tokens, on one scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from shiftguard.core import Ragged
from shiftguard.detectors.ap_ood.heads import AttentionHeads
from shiftguard.detectors.ap_ood.whitening import OddestSpan, TokenWhitening

TINY = 1e-30


class Views(NamedTuple):
    whitening: TokenWhitening | None
    views: list[AttentionHeads | OddestSpan]
    slopes: Tensor  # [views]
    offsets: Tensor

    def white(self, tokens: Ragged) -> Ragged:
        return self.whitening(tokens) if self.whitening else tokens

    def distances(self, white: Ragged) -> Tensor:
        """[rows, views]"""
        return torch.stack([view(white) for view in self.views], 1)

    def evidence(self, distances: Tensor) -> Tensor:
        scaled = distances.clamp_min(TINY).log() if self.whitening else distances
        columns = (scaled * self.slopes + self.offsets).unbind(1)
        # Normal texts have odd spans too, and these must not outrank a text that is odd throughout.
        pairs = zip(self.views, columns, strict=True)
        return torch.stack(
            [x.asinh() if isinstance(view, OddestSpan) else x for view, x in pairs], 1
        )
