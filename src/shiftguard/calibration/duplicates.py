"""Near-duplicates, such as the frames of one video, found by their features and their inputs.

A cluster of the single-linkage tree is a set of near-duplicates if its links are short beside the
usual distance between rows, and the link that joins it to anything else is clearly longer.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor

from shiftguard.core import Reference, Signals
from shiftguard.core.sketches import SIDE, SKETCH

Link = tuple[float, int, int]  # its length, and its two rows

# Distances are shares of the median distance between two rows.
NEAR = 0.3
IDENTICAL = 0.05
_GAP, _SMALL_GAP, _LOOSER = 1.4, 1.1, 1.3
_STEP, _SKIPPED = 0.6, 2  # the longest link within a clip, and how many rows it may span
_FEW = 0.15
_NEIGHBOURS = 12
_WIDTH = 128  # a random projection to this many dimensions keeps distances within a tenth
_WHITENED = 16
LEAST_RANK = 5  # in fewer dimensions, chance alone makes isolated pairs
_BLOCK = 512
# A large cluster is a mode of the distribution, unless its rows are very close.
_LARGE_ROWS, _LARGE_SHARE, _LARGE_SPREAD = 30, 0.025, 0.15
_MODE_SHARE = 0.1
# So is most of a class, unless it is far tighter than a typical class, as blank frames are.
_CLASS_SPREAD, _TIGHTER = 0.01, 0.1
_SKETCHES = 0.8  # what a distance between sketches counts for, since a small pan moves them more


@dataclass(frozen=True)
class Space:
    """Features as points on the CPU, where the median distance between two rows is 1.

    Half of a distance is along the main axes, whitened: where a few directions dominate, as in a
    collapsed classifier, rows that have nothing else in common would look alike.
    """

    origin: Tensor  # [width]
    axes: Tensor  # [width, dimensions]
    rank: int  # up to the number of whitened axes
    sketch_unit: float

    @classmethod
    def of(cls, data: Reference) -> Self:
        sample = data.sample(1000)
        features = sample.map(lambda signals: signals.features).cpu().float()
        width, random = features.shape[1], torch.Generator().manual_seed(0)
        axes = torch.eye(width) if width <= _WIDTH else torch.randn(width, _WIDTH, generator=random)
        origin = features.mean(0)
        points = (features - origin) @ axes
        _, spreads, main = torch.linalg.svd(points, full_matrices=False)
        count = min(_WHITENED, int((spreads > 1e-4 * spreads[0]).sum()))
        whitening = main[:count].T / spreads[:count] * spreads.norm() / max(1, count) ** 0.5
        axes = torch.cat([axes, axes @ whitening], 1)
        sketches = sample.map(lambda signals: signals.dense(SKETCH)).cpu()
        return cls(origin, axes / _usual((features - origin) @ axes), count, _usual(sketches))

    def points(self, signals: Signals) -> Tensor:
        """The sketch comes last. `distances` gives the two parts their due."""
        features = (signals.features.cpu().float() - self.origin) @ self.axes
        return torch.cat([features, signals.dense(SKETCH).cpu() * _SKETCHES / self.sketch_unit], 1)


def _usual(points: Tensor) -> float:
    distances = torch.pdist(points)
    return (float(distances.median()) if len(distances) else 0.0) or 1.0


def distances(points: Tensor, others: Tensor) -> Tensor:
    """The larger of the features' and the sketches': a model may map different inputs together."""
    parts = slice(-(SIDE**2)), slice(-(SIDE**2), None)
    first, second = (torch.cdist(points[:, part], others[:, part]) for part in parts)
    return torch.maximum(first, second, out=first)


def nearest(points: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """For each point, the distance to the nearest of `others`, and which that is."""
    found = [distances(block, others).min(1) for block in points.split(_BLOCK)]
    return torch.cat([x.values for x in found]), torch.cat([x.indices for x in found])


def spread(points: Tensor) -> float:
    """The root mean square distance between two of them."""
    return float((2 * points.var(0, correction=0).sum()).sqrt())


def clusters(points: Tensor, classes: Tensor | None, longest: float) -> Tensor:
    """[rows]: one number for each set of near-duplicates. A tight class is no such set."""
    if longest >= NEAR and (runs := _runs(points, classes)) is not None:
        return runs
    links = _links(points, longest)
    cluster = _isolated(points, classes, links, longest, _GAP)
    repeated = 1 - len(cluster.unique()) / len(points)
    # Independent rows have a few close pairs too, such as paraphrases, and so will the stream.
    if repeated < _FEW:
        return _isolated(points, classes, links, min(longest, IDENTICAL), _GAP)
    # Where most rows plainly have near-duplicates, the doubtful cases are likely ones too.
    if repeated >= 0.5:
        of = cluster.tolist()
        usual = np.quantile([length for length, a, b in links if of[a] == of[b]], 0.95)
        return _isolated(
            points, classes, links, min(longest, float(usual)) * _LOOSER, _SMALL_GAP, cluster
        )
    return cluster


def _runs(points: Tensor, classes: Tensor | None) -> Tensor | None:
    """Where most rows are linked to the one before them, as chance never has it, the data is clips
    in their order. Those are groups even if their frames are too far apart for a gap to show."""
    steps = (points[1:] - points[:-1]).norm(dim=1)
    if len(points) < _LARGE_ROWS or steps.median() > 2 * _STEP:
        return None
    links = _links(points, _STEP)
    joined = torch.zeros(len(points), dtype=torch.bool)  # to the row before
    for length, first, second in links:
        if abs(first - second) <= _SKIPPED and length <= _STEP:
            joined[min(first, second) + 1 : max(first, second) + 1] = True
    if 2 * sum(abs(first - second) == 1 for _, first, second in links) < len(points):
        return None
    starts = (~joined).nonzero()[:, 0]
    runs = starts[(~joined).cumsum(0) - 1]
    are_classes = classes is not None and len(starts) < 2 * len(classes.unique())
    return None if are_classes or runs.bincount().max() > _MODE_SHARE * len(points) else runs


def _isolated(
    points: Tensor,
    classes: Tensor | None,
    links: list[Link],
    longest: float,
    gap: float,
    start: Tensor | None = None,
) -> Tensor:
    count = len(points)
    root = np.arange(count)
    cluster = root.copy() if start is None else start.numpy().copy()
    members = {row: [row] for row in range(count)}
    inner = np.zeros(count)  # the longest link inside each root's cluster
    class_limit = np.inf if classes is None else _class_limit(points, classes)

    def keep_if_isolated(at: int, outer: float) -> None:
        rows = members[at]
        if len(rows) < 2 or inner[at] > longest or outer < gap * inner[at]:
            return
        share = len(rows) / count
        large = share > _LARGE_SHARE and len(rows) > _LARGE_ROWS
        limit = IDENTICAL if share > _MODE_SHARE else _LARGE_SPREAD if large else np.inf
        if classes is not None and 2 * len(rows) >= (classes == classes[rows].mode().values).sum():
            limit = class_limit
        if spread(points[rows]) <= limit:
            cluster[rows] = cluster[rows].min()

    for length, first, second in links:
        smaller, larger = sorted((root[first], root[second]), key=lambda at: len(members[at]))
        keep_if_isolated(smaller, length)
        keep_if_isolated(larger, length)
        root[members[smaller]], inner[larger] = larger, length
        members[larger] += members.pop(smaller)
    for at in members:
        keep_if_isolated(at, np.inf)
    return torch.from_numpy(cluster)


def _class_limit(points: Tensor, classes: Tensor) -> float:
    typical = np.median([spread(points[classes == x]) for x in classes.unique()])
    return float(np.clip(_TIGHTER * typical, _CLASS_SPREAD, IDENTICAL))


def _links(points: Tensor, longest: float) -> list[Link]:
    """The spanning forest over the neighbours of the rows that have a near one, shortest first."""
    count, edges = len(points), []
    for rows in torch.arange(count).split(_BLOCK):
        apart = distances(points[rows], points)
        apart[torch.arange(len(rows)), rows] = torch.inf
        near = apart.amin(1) <= longest
        lengths, others = apart[near].topk(min(_NEIGHBOURS, count - 1), largest=False)
        edges.append((lengths, rows[near, None].expand_as(others), others))
    length, first, second = (torch.cat(x).flatten().numpy() for x in zip(*edges, strict=True))
    # A sparse graph takes a length of 0 for no link, and rounding hides what lies below this.
    ends = first.astype(np.int32), second.astype(np.int32)
    graph = scipy.sparse.coo_array((length.clip(min=1e-3), ends), (count, count))
    forest = scipy.sparse.csgraph.minimum_spanning_tree(graph.tocsr()).tocoo()
    return sorted(zip(forest.data.tolist(), forest.row.tolist(), forest.col.tolist(), strict=True))
