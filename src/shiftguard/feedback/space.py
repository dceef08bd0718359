"""The space in which rows are compared: a row's dense signals as one point on a sphere."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Column, Signals
from shiftguard.core.signals import ENCODER, HEATMAP
from shiftguard.feedback.spots import Spots
from shiftguard.models import Need, Run
from shiftguard.parts import Part

WIDTH = 1024  # at most, so that what is retained of a row is bounded
_OTHER_EXTRAS = 0.5  # their squared length together, where that of the features is 1
_LENGTH = 0.02  # likewise, that of the features' log length
_LIFT = 0.3  # a constant entry, so that a row near the centre has no direction by chance
_BLOCK = 1024
UNADAPTED = "unadapted"


@dataclass(frozen=True)
class UnadaptedFeatures(Need):
    """By these a reviewed row is known again, whatever an adapter has learnt since."""

    portable = True
    pooled: tuple[Need, ...]  # the other needs of the pass, which an adapter gathers again

    def read(self, run: Run) -> Mapping[str, Column]:
        layers = {f"{UNADAPTED} {k}": x for need in self.pooled for k, x in need.read(run).items()}
        return {UNADAPTED: run.signals.features.detach(), **layers}


class Space(Part, tag="space"):
    extras: list[str]
    mean: Tensor  # of the features
    centre: Tensor  # [all columns]
    scale: Tensor  # [all columns], with random signs
    spots: Spots | None = None  # if the detector gives heatmaps

    @classmethod
    def fit(cls, normal: Signals) -> Self:
        """Every later pass must give the extras of `normal`."""
        extras = [x for x, y in normal.extras.items() if isinstance(y, Tensor) and y.ndim == 2]
        others = sum(name != ENCODER for name in extras)
        weights = [
            _LENGTH,
            1.0,
            *(1.0 if name == ENCODER else _OTHER_EXTRAS / others for name in extras),
        ]
        blocks = [block.nan_to_num(0, 0, 0) for block in _blocks(normal, extras)]
        lengths = [(x - x.mean(0)).square().sum(1).mean().sqrt().clamp_min(1e-20) for x in blocks]
        lengths[0] = lengths[0].clamp_min(0.1)  # of unit features, only rounding would show
        scales = zip(weights, lengths, blocks, strict=True)
        scale = torch.cat([(w**0.5 / length).expand(x.shape[1]) for w, length, x in scales])
        signs = torch.randint(2, scale.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        centre = torch.cat([x.mean(0) for x in blocks])
        return cls(extras, normal.features.float().mean(0), centre, scale * signs.to(scale))

    def forward(self, signals: Signals) -> Tensor:
        """[rows, at most WIDTH + 1], of length 1. Wider ones are folded, as in a count sketch."""
        points = (torch.cat(_blocks(signals, self.extras), 1) - self.centre) * self.scale
        points = points.nan_to_num(0, 0, 0)
        if (width := len(self.scale)) > WIDTH:
            points = F.pad(points, (0, -width % WIDTH)).unflatten(1, (-1, WIDTH)).sum(1)
        return F.normalize(F.pad(points, (0, 1), value=_LIFT), dim=1)

    def spots_of(self, signals: Signals) -> Tensor | None:
        """None unless the signals have their heatmaps."""
        if self.spots is None or HEATMAP not in signals.extras:
            return None
        grades: Tensor = self.spots(signals.dense(HEATMAP))
        return grades


def _blocks(signals: Signals, extras: list[str]) -> list[Tensor]:
    """Directions, with the log length apart: or all short features would be alike."""
    features = signals.dense(UNADAPTED) if UNADAPTED in signals.extras else signals.features
    extras = [f"{UNADAPTED} {x}" if f"{UNADAPTED} {x}" in signals.extras else x for x in extras]
    length = features.float().square().sum(1, keepdim=True).clamp_min(1e-30).log() / 2
    return [
        length,
        *(F.normalize(x.float(), dim=1) for x in (features, *map(signals.dense, extras))),
    ]


def distances(points: Tensor, others: Tensor) -> Tensor:
    return (2 - 2 * points @ others.T).clamp_min(0).sqrt()


def nearest(points: Tensor, others: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
    """Distances, ascending, and indices into `others`: each [rows, at most `count`]."""
    found = [(x @ others.T).topk(min(count, len(others))) for x in points.split(_BLOCK)]
    cosines, indices = (torch.cat(column) for column in zip(*found, strict=True))
    return (2 - 2 * cosines).clamp_min(0).sqrt(), indices
