"""Near-duplicates, such as the frames of one video, found by their features.

A cluster of the single-linkage tree is a set of near-duplicates if its links are short beside the
usual distance between rows, and the link that joins it to anything else is clearly longer.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from torch import Tensor

from shiftguard.core import Reference

Link = tuple[float, int, int]  # its length, and its two rows

# Distances are shares of the median distance between two rows.
NEAR = 0.3
IDENTICAL = 0.05
_GAP, _SMALL_GAP, _LOOSER = 1.4, 1.1, 1.3
_FEW = 0.15
_NEIGHBOURS = 12
_WIDTH = 128  # a random projection to this many dimensions keeps distances within a tenth
_WHITENED = 16
LEAST_RANK = 5  # in fewer dimensions, chance alone makes isolated pairs
_BLOCK = 512
# A large cluster is a mode of the distribution, unless its rows are very close.
_LARGE_ROWS, _LARGE_SHARE, _LARGE_SPREAD = 30, 0.025, 0.15
_MODE_SHARE = 0.1
_WITHIN_CLASS = 1.6  # the usual ratio of all distances to those within a class


@dataclass(frozen=True)
class Space:
    """Features as points on the CPU, where the median distance between two rows is 1.

    Half of a distance is along the main axes, whitened: where a few directions dominate, as in a
    collapsed classifier, rows that have nothing else in common would look alike.
    """

    origin: Tensor  # [width]
    axes: Tensor  # [width, dimensions]
    rank: int  # up to the number of whitened axes

    @classmethod
    def of(cls, data: Reference, by_class: bool) -> Self:
        """With `by_class`, the unit shrinks where classes are tight, as after neural collapse."""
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
        distances = torch.pdist((features - origin) @ axes)
        usual = float(distances.median()) if len(distances) else 0.0
        if by_class and (same := torch.pdist(sample.labels[:, None].float()) == 0).any():
            usual = min(usual, _WITHIN_CLASS * float(distances[same].median()))
        return cls(origin, axes / (usual or 1.0), count)

    def points(self, features: Tensor) -> Tensor:
        return (features.cpu().float() - self.origin) @ self.axes


def nearest(points: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """For each point, the distance to the nearest of `others`, and which that is."""
    found = [torch.cdist(block, others).min(1) for block in points.split(_BLOCK)]
    return torch.cat([x.values for x in found]), torch.cat([x.indices for x in found])


def spread(points: Tensor) -> float:
    """The root mean square distance between two of them."""
    return float((2 * points.var(0, correction=0).sum()).sqrt())


def clusters(points: Tensor, longest: float) -> Tensor:
    """[rows]: one number for each set of near-duplicates."""
    links = _links(points, longest)
    cluster = _isolated(points, links, longest, _GAP)
    repeated = 1 - len(cluster.unique()) / len(points)
    # Independent rows have a few close pairs too, such as paraphrases, and so will the stream.
    if repeated < _FEW:
        return _isolated(points, links, min(longest, IDENTICAL), _GAP)
    # Where most rows plainly have near-duplicates, the doubtful cases are likely ones too.
    if repeated >= 0.5:
        of = cluster.tolist()
        usual = np.quantile([length for length, a, b in links if of[a] == of[b]], 0.95)
        return _isolated(points, links, min(longest, float(usual)) * _LOOSER, _SMALL_GAP, cluster)
    return cluster


def _isolated(
    points: Tensor, links: list[Link], longest: float, gap: float, start: Tensor | None = None
) -> Tensor:
    count = len(points)
    root = np.arange(count)
    cluster = root.copy() if start is None else start.numpy().copy()
    members = {row: [row] for row in range(count)}
    inner = np.zeros(count)  # the longest link inside each root's cluster

    def keep_if_isolated(at: int, outer: float) -> None:
        rows = members[at]
        if len(rows) < 2 or inner[at] > longest or outer < gap * inner[at]:
            return
        share = len(rows) / count
        large = share > _LARGE_SHARE and len(rows) > _LARGE_ROWS
        limit = IDENTICAL if share > _MODE_SHARE else _LARGE_SPREAD if large else np.inf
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


def _links(points: Tensor, longest: float) -> list[Link]:
    """The spanning forest over the neighbours of the rows that have a near one, shortest first."""
    count, edges = len(points), []
    for rows in torch.arange(count).split(_BLOCK):
        distances = torch.cdist(points[rows], points)
        distances[torch.arange(len(rows)), rows] = torch.inf
        near = distances.amin(1) <= longest
        lengths, others = distances[near].topk(min(_NEIGHBOURS, count - 1), largest=False)
        edges.append((lengths, rows[near, None].expand_as(others), others))
    length, first, second = (torch.cat(x).flatten().numpy() for x in zip(*edges, strict=True))
    # A sparse graph takes a length of 0 for no link, and rounding hides what lies below this.
    graph = coo_array((length.clip(min=1e-3), (first, second)), (count, count))
    forest = minimum_spanning_tree(graph.tocsr()).tocoo()
    return sorted(zip(forest.data.tolist(), forest.row.tolist(), forest.col.tolist(), strict=True))
