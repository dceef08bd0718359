"""Nearest neighbours by inner product."""

import torch
from torch import Tensor

from shiftguard.core.stats.products import linear

_BLOCK_VALUES = 2**22


def top_products(queries: Tensor, bank: Tensor, count: int) -> Tensor:
    """[rows, count]: each query's largest inner products with the bank's rows, in any order."""
    if torch.compiler.is_compiling():
        return (queries @ bank.T).topk(count).values
    blocks = queries.split(max(256, _BLOCK_VALUES // len(bank)))
    return torch.cat([linear(block, bank).topk(count, sorted=False).values for block in blocks])
