"""Reductions over the tokens of each row, without padding. They export to ONNX."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shiftguard.core.signals import Ragged


def row_groups(ragged: Ragged, size: int) -> Iterator[Ragged]:
    """Whole rows, in order, about `size` values at a time."""
    _, rows = (ragged.lengths.cumsum(0) // size).unique_consecutive(return_counts=True)
    start = 0
    for lengths in ragged.lengths.split(rows.tolist()):
        end = start + int(lengths.sum())
        yield Ragged(ragged.values[start:end], lengths)
        start = end


def _reduced(ragged: Ragged, start: float, how: str) -> Tensor:
    values = ragged.values
    rows = ragged.row.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    result = values.new_full((ragged.lengths.shape[0], *values.shape[1:]), start)
    return result.scatter_reduce(0, rows, values, how)


def row_sums(ragged: Ragged) -> Tensor:
    return _reduced(ragged, 0.0, "sum")


def row_maxima(ragged: Ragged) -> Tensor:
    return _reduced(ragged, -torch.inf, "amax")


def row_means(ragged: Ragged) -> Tensor:
    sums = row_sums(ragged)
    return sums / ragged.lengths.view(-1, *[1] * (sums.ndim - 1))


def trailing_sums(ragged: Ragged, size: int) -> Tensor:
    """For each number, the sum of the `size` numbers of its row that end with it."""
    values, row = ragged.values, ragged.row
    place = torch.arange(values.shape[0], device=values.device)
    earlier = place[:, None] - torch.arange(size, device=values.device)
    first = (ragged.lengths.cumsum(0) - ragged.lengths)[row]
    return torch.where(earlier >= first[:, None], values[earlier.clamp_min(0)], 0).sum(1)
