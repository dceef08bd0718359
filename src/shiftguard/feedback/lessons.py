"""What reviewed rows change about a score. The detector itself stays as it was fitted.

A regression that tells the confirmed unknowns from normal rows lifts the scores of their like.
Within a ball around each reviewed row, the score is moved outright.
"""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from shiftguard.core import Signals
from shiftguard.core.stats.sampling import permutation
from shiftguard.detectors.auto.taught import Taught
from shiftguard.detectors.with_outliers import lifted, median_and_unit
from shiftguard.feedback.retained import Retained
from shiftguard.feedback.space import distances, nearest
from shiftguard.feedback.spots import excused_by, within
from shiftguard.parts import Part

_FITTING_ROWS, _NORMAL_ROWS, _OUTLIER_ROWS = 800, 200, 400  # for the regression
_COPY = 0.4  # of the way to the nearest row of the other side
_LEAST_RADIUS = 0.02
_EDGE = 0.05  # the outer share of a radius, in which the effect fades
_NEIGHBOURS = 3
_SPREAD = 1.08  # times the distance to a row's neighbours; distances differ little in many axes
_NOVEL = 1.05
_MENDED = 2.0  # interquartile ranges below a confirmed defect, at which a part no longer has it


class Balls(Part, tag="balls"):
    """Around reviewed rows. In each, a score of `start` is moved to `end`."""

    centres: Tensor  # [rows, width]
    radii: Tensor
    start: Tensor
    end: Tensor
    excused: Tensor | None = None  # [rows, places]: how odd an image may be at each, as in `Spots`

    def __getitem__(self, rows: Tensor) -> "Balls":
        columns = (getattr(self, name) for name in self.fields())
        return Balls(*(x if x is None else x[rows] for x in columns))  # type: ignore[arg-type]

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each [rows, balls]: the distance, and how far a row is inside, from 0 to 1."""
        apart = distances(points, self.centres)
        return apart, ((1 - apart / self.radii) / _EDGE).clamp(0, 1)


class Lessons(Part, tag="lessons"):
    median: float  # of normal rows' scores
    unit: float  # their interquartile range, as the upper half shows it
    lift: Taught | None = None
    normal: Balls | None = None
    outliers: Balls | None = None

    def forward(self, own: Tensor, points: Tensor, spots: Tensor | None = None) -> Tensor:
        """From the detector's `own` score. A row that no lesson touches keeps that exactly.

        Images that come with `spots` may differ by a defect that their points do not show.
        """
        score = own
        if self.lift:
            score = lifted(own, self.lift(Signals(points)), self.median, self.unit)
        if self.normal:
            apart, inside = self.normal(points)
            # A row that is odder than the reviewed ones keeps the difference, unless it is one.
            odder = (own[:, None] - self.normal.start).relu()
            if spots is None or self.normal.excused is None:
                odder = odder * (apart > _LEAST_RADIUS / 2)
            else:
                inside = inside * within(spots, self.normal.excused)
            target = (self.normal.end + odder).minimum(score[:, None])
            score = (
                (target + (score[:, None] - target) * (1 - inside))
                .where(inside > 0, score[:, None])
                .amin(1)
            )
        if self.outliers:
            inside = self.outliers(points)[1]
            if spots is not None:
                inside = inside * (own[:, None] > self.outliers.start - _MENDED * self.unit)
            score = score + ((self.outliers.end - score[:, None]).relu() * inside).amax(1)
        return score

    def with_normal(self, rows: Tensor) -> Self:
        """Only these of the rows that were reviewed as normal lower a score."""
        return replace(self, normal=self.normal[rows] if self.normal and rows.any() else None)


def learn(retained: Retained) -> Lessons:
    """From all reviewed rows at once, so that it does not matter in which round each came."""
    assert retained.calibration is not None
    scores = retained.calibration.scores.float()
    median, unit = median_and_unit(scores)
    fitting, normal, outliers = (
        x.points() for x in (retained.fitting, retained.normal, retained.outliers)
    )
    known = torch.cat([fitting, normal])
    lessons = Lessons(median, unit)
    if len(outliers):
        apart = normal[~torch.isin(retained.normal.digests, retained.calibration.digests)]
        some = torch.cat([_some(fitting, _FITTING_ROWS), _some(apart, _NORMAL_ROWS)])
        lessons.lift = Taught.of(Signals(some), Signals(_some(outliers, _OUTLIER_ROWS)))
        radii = (_COPY * nearest(outliers, known)[0][:, 0]).clamp_min(_LEAST_RADIUS)
        # Far enough for a class whose scores are scaled down.
        end = torch.full_like(radii, 3 * float(scores.max()) - 2 * median + 15 * unit)
        lessons.outliers = Balls(outliers, radii, retained.outliers.scores.clone(), end)
    if len(normal):
        radii, start, novel = _reach(retained, normal, fitting)
        if len(outliers):
            radii = radii.minimum(0.9 * nearest(normal, outliers)[0][:, 0])
        classes, index = retained.normal.predicted.unique(return_inverse=True)
        usual = torch.stack([scores[retained.calibration.predicted == x].median() for x in classes])
        end = usual.nan_to_num(median).clamp_max(median)[index]
        lessons.normal = Balls(normal, radii.clamp_min(_LEAST_RADIUS), start, end)
        if retained.normal.spots.numel():
            excused = excused_by(retained.normal.spots)
            # A new kind may be odd wherever any of its rows is.
            excused[novel] = (excused * novel[:, None]).amax(0)
            lessons.normal.excused = excused
    return lessons


def _some(points: Tensor, rows: int) -> Tensor:
    return points[permutation(len(points))[:rows]]


def _reach(retained: Retained, normal: Tensor, fitting: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The radius of each normal row's ball, the score up to which rows in it are as it is, and
    whether it is of a new kind.

    An ordinary false alarm lies where unknowns do, so it vouches only for its near copies. Rows of
    a new class or kind vouch for their surroundings. A new kind shows by being nearer to itself
    than to the fitting rows, by more than the highest-scoring calibration rows are.
    """
    calibration, scores = retained.calibration, retained.normal.scores.clone()
    assert calibration is not None
    to_fitting = nearest(normal, fitting, _NEIGHBOURS)[0]
    copies, to_fitting = _COPY * to_fitting[:, 0], to_fitting.mean(1)
    if len(normal) <= _NEIGHBOURS:
        return copies, scores, torch.zeros(len(normal), dtype=torch.bool)
    apart, neighbours = nearest(normal, normal, 2 * _NEIGHBOURS + 1)
    own = apart[:, 1 : _NEIGHBOURS + 1].mean(1).clamp_min(1e-3)
    novelty = (to_fitting / own)[neighbours[:, : _NEIGHBOURS + 1]].median(1).values
    tail = calibration[calibration.scores.argsort()[-max(20, len(calibration) // 20) :]].points()
    far, near = (nearest(tail, x, _NEIGHBOURS)[0].mean(1) for x in (fitting, normal))
    novel = novelty > _NOVEL * (far / near.clamp_min(1e-3)).quantile(0.9).clamp_min(1)
    if retained.first_probe:
        novel |= retained.normal.labels >= retained.first_probe.classes
    usual = own[novel].median().nan_to_num(0)  # a loner does not vouch for more than the others
    radii = (_SPREAD * own.minimum(to_fitting).clamp_max(usual)).maximum(copies)
    return radii.where(novel, copies), scores[neighbours].amax(1).where(novel, scores), novel
