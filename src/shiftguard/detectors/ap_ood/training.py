"""Training AP-OOD's queries on batches of rows, in bounded memory."""

import math
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from shiftguard.core import Ragged, Reference, progress
from shiftguard.detectors.ap_ood.heads import AttentionHeads
from shiftguard.errors import UnsoundError

_POOL_VALUES = 2**27  # token values that are in memory at once: 512 MB

Corpus = Callable[[Reference], Iterator[Ragged]]


class Recipe(NamedTuple):
    beta: float
    queries: int
    steps: int
    batch_size: int
    learning_rate: float
    outlier_weight: float


def batches(data: Reference, corpus: Corpus, size: int) -> Iterator[Ragged]:
    """Endless, in shuffled epochs. A corpus that outgrows the pool is read a random part a time."""
    random = torch.Generator().manual_seed(0)
    size, sample = min(size, len(data)), data.sample(256)
    values_per_row = sum(tokens.values.numel() for tokens in corpus(sample)) / len(sample)
    pool_rows = size * max(1, int(_POOL_VALUES / values_per_row / size))

    def load(rows: Reference) -> list[Tensor]:
        return [row for x in corpus(rows) for row in x.values.split(x.lengths.tolist())]

    def pools() -> Iterator[list[Tensor]]:
        while True:
            for part in torch.randperm(len(data), generator=random).split(pool_rows):
                yield load(data[part.sort().values])

    for pool in repeat(load(data)) if len(data) <= pool_rows else pools():
        order = torch.randperm(len(pool), generator=random).tolist()
        for at in range(0, len(pool) - size + 1, size):
            rows = [pool[row] for row in order[at : at + size]]
            yield Ragged(torch.cat(rows), torch.tensor([*map(len, rows)], device=rows[0].device))


def train(
    heads: AttentionHeads,
    normal: Iterator[Ragged],
    outliers: Iterator[Ragged] | None,
    recipe: Recipe,
) -> None:
    """Adam, at a rate that falls along a half cosine."""
    queries = heads.queries.requires_grad_()
    optimiser = torch.optim.Adam([queries])
    with progress.task("Training ap-ood", recipe.steps) as advance:
        for step in range(recipe.steps):
            decay = (1 + math.cos(math.pi * step / recipe.steps)) / 2
            optimiser.param_groups[0]["lr"] = recipe.learning_rate * decay
            batch = next(normal), None if outliers is None else next(outliers)
            with torch.enable_grad():
                (queries.grad,) = torch.autograd.grad(
                    heads.loss(*batch, recipe.outlier_weight), queries
                )
            optimiser.step()
            advance(1)
    heads.queries = queries.detach()
    if not heads.queries.isfinite().all():
        raise UnsoundError("ap-ood's training diverged. Lower beta or learning_rate.")
