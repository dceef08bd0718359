"""Optimisers as pure steps, so that their state is saved like any other."""

from typing import Literal

import torch
from torch import Tensor

from shiftguard.adapters.base import State

Optimiser = Literal["sgd", "nesterov", "adam"]

_SQUARE_DECAY = 0.999


def direction(
    optimiser: Optimiser, state: State, gradient: Tensor, momentum: float
) -> tuple[State, Tensor]:
    """The next state, and the d of θ ← θ − lr·d, as torch.optim has them. The first state is {}."""
    zero = gradient.new_zeros(())
    if optimiser != "adam":
        velocity = gradient.add(state.get("velocity", zero), alpha=momentum)
        ahead = velocity if optimiser == "sgd" else gradient.add(velocity, alpha=momentum)
        return {"velocity": velocity}, ahead
    count = state.get("count", zero.long()) + 1
    mean = torch.lerp(gradient, state.get("mean", zero), momentum)
    square = torch.lerp(gradient.square(), state.get("square", zero), _SQUARE_DECAY)
    spread = (square / (1 - _SQUARE_DECAY ** int(count))).sqrt_().add_(1e-8)
    ahead = (mean / (1 - momentum ** int(count))).div_(spread)
    return {"count": count, "mean": mean, "square": square}, ahead
