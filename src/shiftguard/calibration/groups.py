"""Which rows of the held-out data depend on each other, and a split that keeps those together.

Copies, near-duplicates and the rows of one of the user's groups count as one draw. An input that
comes again and again, such as "ok" or a black frame, is frequent: the stream will have it too, so
it is remembered, and neither sets the threshold nor is ever flagged.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from shiftguard.calibration import duplicates
from shiftguard.core import Reference, Signals

NO_GROUP = -1
_FREQUENT_COPIES = 4
_FREQUENT_FACTOR = 3  # times the usual number of copies: data may be copied as a whole
_MOST_FREQUENT = 256
_LEAK = 0.2  # as a share of the usual distance, as in `duplicates`


def effective_count(sizes: Tensor) -> float:
    """How many equal groups are worth as much as groups of these sizes (Kish)."""
    return float(sizes.sum()) ** 2 / max(1, int(sizes.square().sum()))


@dataclass(frozen=True)
class Frequent:
    rows: Tensor  # [n]: positions in the store, ascending
    input: Tensor  # [n]: which of the frequent inputs each row is, from 0
    shares: Tensor  # [inputs]: of all rows


@dataclass(frozen=True)
class Groups:
    """Distinct rows, and the group of each."""

    rows: Tensor  # [n]: positions in the store, ascending
    group: Tensor  # [n]: a pseudo-random key, which the order of the rows cannot sway
    copies: Tensor  # [n]

    def __len__(self) -> int:
        return len(self.group.unique())

    def __getitem__(self, chosen: Tensor) -> Self:
        return replace(
            self, rows=self.rows[chosen], group=self.group[chosen], copies=self.copies[chosen]
        )

    @property
    def sizes(self) -> Tensor:
        """[groups], in the order of their keys."""
        keys, index = self.group.unique(return_inverse=True)
        return torch.zeros_like(keys).index_add_(0, index, self.copies)

    @property
    def worth(self) -> float:
        """In independent rows."""
        return effective_count(self.sizes)

    @property
    def weights(self) -> Tensor:
        """[n], which add up to `worth`."""
        return self.copies.double() * int(self.copies.sum()) / int(self.sizes.square().sum())

    def first(self, groups: int, worth: int = 0) -> Tensor:
        """A mask of the first `groups` groups, and of as many more as it takes to have `worth`."""
        sizes = self.sizes.double()
        enough = sizes.cumsum(0).square() >= worth * sizes.square().cumsum(0)
        enough &= torch.arange(1, len(sizes) + 1) >= groups
        count = int(enough.int().argmax()) + 1 if enough.any() else len(sizes)
        index: Tensor = self.group.unique(return_inverse=True)[1]
        return index < (count if groups or worth else 0)

    def representatives(self, stride: float, digests: Tensor, heavy_tailed: bool) -> Tensor:
        """A mask of the rows that are like those that the monitor counts: a pseudo-random one in
        `stride` of each group, and only rows that come once, if there are enough. Those stand for
        the inputs that have not been seen (Good and Turing)."""
        once = self.copies == 1
        usable = once if once.sum() >= (3 if heavy_tailed else len(once) / 2) else once | True
        order = digests.argsort()
        order = order[usable[order]]
        order = order[self.group[order].argsort(stable=True)]
        _, index, sizes = self.group[order].unique(return_inverse=True, return_counts=True)
        place = torch.arange(len(order)) - (sizes.cumsum(0) - sizes)[index]
        chosen = order[place < (sizes / stride).round().clamp_min(1)[index]]
        return torch.zeros_like(once).index_fill_(0, chosen, True)


def first_occurrences(keys: Tensor) -> Tensor:
    """A mask of the rows that repeat no earlier one."""
    mask = torch.zeros(len(keys), dtype=torch.bool)
    mask[np.unique(keys.numpy(), return_index=True)[1]] = True
    return mask


def find_groups(
    data: Reference, digests: Tensor, given: Tensor, by_class: bool, most: int
) -> tuple[Groups, Frequent]:
    """Groups a pseudo-random sample of at most `most` distinct rows of `data`.

    `digests` and the user's `given` groups have one entry for each row. With `by_class`, the
    labels tell classes apart, so that a tight class is not taken for near-duplicates.
    """
    keys, distinct, copies = digests.unique(return_inverse=True, return_counts=True)
    # Digests are random, so the lowest are a sample.
    pooled = (copies >= max(_FREQUENT_COPIES, len(data) // 1000)) | (torch.arange(len(keys)) < most)
    rows = (first_occurrences(digests) & pooled[distinct]).nonzero()[:, 0]
    pool, space = data[rows], duplicates.Space.of(data[rows])
    points = pool.map(space.points)
    longest = duplicates.IDENTICAL if (given != NO_GROUP).any() else duplicates.NEAR
    longest = longest if space.rank >= duplicates.LEAST_RANK else 1e-3
    cluster = duplicates.clusters(points, pool.labels if by_class else None, longest)

    # Within one of the user's groups, an input counts once.
    cluster_of = torch.full_like(keys, -1).index_put_((distinct[rows],), cluster)[distinct]
    owner = torch.where(given == NO_GROUP, -1 - torch.arange(len(data)), given)
    pairs = np.unique((cluster_of * 2 * len(data) + owner + len(data))[cluster_of >= 0].numpy())
    draws = torch.from_numpy(pairs // (2 * len(data))).bincount(minlength=len(rows))
    often = max(_FREQUENT_COPIES, _FREQUENT_FACTOR * int(draws[draws > 0].median()))
    heaviest = draws.argsort(descending=True, stable=True)[: int((draws >= often).sum())]
    alike = (x for x in heaviest if duplicates.spread(points[cluster == x]) <= duplicates.IDENTICAL)
    chosen = torch.tensor(list(alike)[:_MOST_FREQUENT], dtype=torch.int64)
    is_frequent, copies = torch.isin(cluster, chosen), copies[distinct[rows]]
    inputs = cluster[is_frequent].unique(return_inverse=True)[1]
    shares = torch.zeros(len(chosen)).index_add_(0, inputs, copies[is_frequent] / len(data))

    # Duplicates go with one of their groups. Joining the groups could chain all into one.
    group = torch.where(given[rows] == NO_GROUP, -1 - cluster, given[rows])
    group = group.new_zeros(len(rows)).scatter_reduce(0, cluster, group, "amax", include_self=False)
    index = group[cluster].unique(return_inverse=True)[1]
    key = torch.zeros_like(rows).index_add_(0, index, digests[rows])[index]
    groups = Groups(pool.rows, key, copies)[~is_frequent]
    return groups, Frequent(pool.rows[is_frequent], inputs, shares)


def near_to(calibration: Reference, groups: Groups, others: Reference) -> Tensor:
    """Which of `others` lie much nearer to a calibration row than any other group of those does."""
    space = duplicates.Space.of(calibration)
    points = calibration.map(space.points)
    if len(groups) < 2 or space.rank < duplicates.LEAST_RANK:
        return torch.zeros(len(others), dtype=torch.bool)
    apart = [
        duplicates.distances(block, points)
        .masked_fill_(own[:, None] == groups.group, torch.inf)
        .amin(1)
        for block, own in zip(points.split(512), groups.group.split(512), strict=True)
    ]
    reach = (torch.cat(apart) / 3).clamp_max(_LEAK)

    def is_near(signals: Signals) -> Tensor:
        distance, which = duplicates.nearest(space.points(signals), points)
        return distance < reach[which]

    return others.map(is_near)
