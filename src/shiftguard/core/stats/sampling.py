"""Random draws that are the same in every run, and leave the global generator alone."""

import torch
from torch import Tensor


def permutation(count: int, seed: int = 0) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))
