"""Where an image is odd. Its pooled features, by which a reviewed row is known, hide a small
defect, and a classifier's leave out all beyond its crop."""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.detectors.with_outliers import median_and_unit
from shiftguard.parts import Part

_PLACES = 1024  # at most, so that what is retained of a row is bounded
_LEVELS = (0, 1.5, 3.5, 7, 13, 24)  # above a typical normal heatmap's peak, in interquartile ranges


class Spots(Part, tag="spots"):
    size: tuple[int, int]  # the places, down and across
    levels: Tensor

    @classmethod
    def of(cls, normal: Tensor) -> Self:
        """From the heatmaps of normal rows that the detector was not fitted on."""
        peaks, (_, down, across) = normal.flatten(1).amax(1).float(), normal.shape
        median, unit = median_and_unit(peaks)
        step = math.ceil(math.sqrt(down * across / _PLACES))
        size = -(-down // step), -(-across // step)
        return cls(size, median + unit * peaks.new_tensor(_LEVELS))

    def forward(self, heatmaps: Tensor) -> Tensor:
        """[rows, down, across]: each place's grade, which is how many levels it is above."""
        (down, across), heat = self.size, heatmaps[:, None].float()
        steps = -(-int(heat.shape[2]) // down), -(-int(heat.shape[3]) // across)
        heat = F.max_pool2d(F.interpolate(heat, (down * steps[0], across * steps[1])), steps)
        return (heat > self.levels[:, None, None]).sum(1)


def excused_by(spots: Tensor) -> Tensor:
    """[rows, places]: the highest grades of a near copy, which may be a place and a grade off."""
    return (F.max_pool2d(spots.float(), 3, 1, 1) + 1).flatten(1).to(torch.uint8)


def within(spots: Tensor, excused: Tensor) -> Tensor:
    """[rows, others]: whether a row is nowhere odder than the other has `excused`."""
    grades, excused = spots.flatten(1).float(), excused.float()
    beyond = [(grades > x).float() @ (excused == x).float().T for x in range(1, len(_LEVELS))]
    return torch.stack(beyond).sum(0) < 0.5
