"""Where float64 may be used. Apple's MPS has none, and on other GPUs it is slow."""

import torch
from torch import Tensor


def on_host(values: Tensor) -> Tensor:
    """As float64 on the CPU, for fitting. Results go back with `.to(features)`."""
    return values.cpu().double()


def precise(values: Tensor) -> Tensor:
    """As float64 if they are on the CPU, for code that must stay on its device."""
    return values.to(torch.float64) if values.is_cpu else values
