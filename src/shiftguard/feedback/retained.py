"""What a guard keeps of rows for `review` and `update`: bounded, and never pixels or text."""

from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Head, Signals
from shiftguard.feedback.references import References
from shiftguard.feedback.space import Space
from shiftguard.parts import HostPart

FITTING_ROWS = 5000
REVIEWED_ROWS = 2000  # of the normal ones, and as many outliers


class Kept(HostPart, tag="kept-rows"):
    half_points: Tensor  # [rows, width]
    half_features: Tensor  # [rows, width], less their mean; of width 0 without a probe
    predicted: Tensor
    spots: Tensor  # as `Spots` grades them; of width 0 where they are not needed
    labels: Tensor
    digests: Tensor
    scores: Tensor  # the detector's own; zeros for the rows that it was fitted on

    @staticmethod
    def columns(space: Space, signals: Signals, for_probe: bool) -> tuple[Tensor, ...]:
        """The first four fields."""
        features = signals.features[:, : None if for_probe else 0].float()
        features = (features - space.mean[: features.shape[1]]).bfloat16()
        predicted = torch.zeros(len(signals)) if signals.logits is None else signals.z.argmax(1)
        spots = space.spots_of(signals)
        spots = (features[:, :0] if spots is None else spots).to(torch.uint8)
        return space(signals).half().cpu(), features.cpu(), predicted.long().cpu(), spots.cpu()

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(*(getattr(self, name)[rows] for name in self.fields()))

    def __add__(self, other: Self) -> Self:
        if not (len(self) and len(other)):  # whose spots may be of any width
            return self if len(self) else other
        columns = (torch.cat([getattr(self, x), getattr(other, x)]) for x in self.fields())
        return type(self)(*columns)

    def points(self) -> Tensor:
        return F.normalize(self.half_points.float(), dim=1)

    def features(self, space: Space) -> Tensor:
        return self.half_features.float() + space.mean[: self.half_features.shape[1]].cpu()

    def latest(self, rows: int) -> Tensor:
        """A mask of the last rows of each label in turn, so that no class is forgotten."""
        ordered, order = self.labels.sort(stable=True)
        from_last = torch.searchsorted(ordered, ordered, right=True) - torch.arange(len(self))
        return torch.isin(torch.arange(len(self)), order[from_last.argsort(stable=True)[:rows]])


class Retained(HostPart, tag="retained"):
    fitting: Kept  # a sample
    fitting_references: References
    normal: Kept  # as reviewed, the oldest first
    outliers: Kept
    # [normal]: the row was reviewed before the calibration rows were drawn, and is none of them
    settled: Tensor
    first_probe: Head | None  # as `fit` learnt it
    calibration: Kept | None = None
    calibration_references: References | None = None
    weights: Tensor | None = None  # [calibration], as in `Groups`
    groups: Tensor | None = None

    def known(self) -> list[tuple[Kept, References]]:
        """The rows that can be a flagged row's neighbours."""
        known = [(self.fitting, self.fitting_references)]
        if self.calibration and self.calibration_references:
            known.append((self.calibration, self.calibration_references))
        return known
