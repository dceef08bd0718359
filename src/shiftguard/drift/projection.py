"""The few numbers by which the drift monitor knows a row."""

from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Inputs, Reference, Signals, sketches
from shiftguard.core.signals import ENCODER
from shiftguard.core.sketches import SIDE, layout
from shiftguard.parts import Part

AXES = 32
_AXIS_ROWS = 1000
# The columns of an observation. The statistics are the score, the log length and the axes.
CLASS, SKETCH, STATISTICS = 0, slice(1, 1 + SIDE**2), slice(1 + SIDE**2, None)
SCORE, LENGTH, AXES_FROM = range(STATISTICS.start, STATISTICS.start + 3)


class DriftProjection(Part, tag="drift-projection"):
    axes: Tensor  # [width, axes], scaled so that normal rows vary by 1 along each
    encoder_axes: Tensor | None = None  # the same, in a second encoder's features

    @classmethod
    def fit(cls, data: Reference) -> Self:
        sample = data.sample(_AXIS_ROWS)
        axes = _main_axes(sample.map(lambda signals: signals.features), sample.labels)
        if ENCODER not in data.first.extras:
            return cls(axes)
        return cls(axes, _main_axes(sample.map(lambda x: x.dense(ENCODER)), sample.labels))

    def forward(self, signals: Signals, score: Tensor, inputs: Inputs | None = None) -> Tensor:
        """[rows, columns]"""
        features = signals.features
        length = features.square().sum(1, keepdim=True).sqrt().clamp_min(1e-30)
        label = torch.zeros_like(score) if signals.logits is None else signals.z.argmax(1)
        sketch = features.new_zeros(len(score), SIDE**2)
        if inputs is None and sketches.SKETCH in signals.extras:  # a row that `fit` has kept
            sketch = _standardised(signals.dense(sketches.SKETCH))
        elif inputs is not None and inputs.are_images:
            sketch = _standardised(layout(inputs.main))
        columns = [
            label[:, None],
            sketch,
            score[:, None],
            length.log().round(decimals=4),  # of unit features, only rounding errors would show
            features @ self.axes / length,
        ]
        if self.encoder_axes is not None:
            columns.append(F.normalize(signals.dense(ENCODER), dim=1) @ self.encoder_axes)
        return torch.cat([column.to(features) for column in columns], 1)


def _main_axes(features: Tensor, labels: Tensor) -> Tensor:
    """Of the features' direction, clear of the class means if there is room."""
    centred = F.normalize(features, dim=1).cpu().double()
    centred -= centred.mean(0)
    classes, labels = labels.unique(return_inverse=True)
    if 1 < len(classes) <= min(centred.shape) / 2:
        sums = centred.new_zeros(len(classes), centred.shape[1]).index_add_(0, labels, centred)
        between = torch.linalg.svd(sums, full_matrices=False).Vh[:-1]
        centred.addmm_(centred @ between.T, between, alpha=-1)
    wide = len(centred) < centred.shape[1]  # then the rows' products are the smaller matrix
    squares, axes = torch.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    main = (squares > max(1e-8 * float(squares[-1]), 1e-12)).nonzero()[:, 0].flip(0)[:AXES]
    axes, lengths = axes[:, main], squares[main].sqrt()
    axes = centred.T @ axes / lengths if wide else axes
    scaled: Tensor = axes / lengths * len(centred) ** 0.5
    return scaled.to(features.dtype).to(features.device)


def _standardised(coarse: Tensor) -> Tensor:
    """An image's layout, whatever its brightness and contrast."""
    return F.normalize(coarse - coarse.mean(1, keepdim=True), dim=1)
