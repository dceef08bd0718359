"""A search without gradients: CMA-ES in its matrix-adaptation form (Beyer and Sendhoff, 2017).

It adapts a square root M of the covariance, so no step needs an eigendecomposition.

    x = mean + σ·M·z,   z ~ N(0, I)
"""

import math

import torch
from torch import Tensor

from shiftguard.adapters.base import State


def start(mean: Tensor, step: float) -> State:
    root = torch.eye(len(mean), dtype=mean.dtype, device=mean.device)
    return {"mean": mean, "step": mean.new_tensor(step), "root": root, "path": mean * 0}


def propose(state: State, draws: Tensor) -> Tensor:
    """One candidate for each row of standard normal draws."""
    return state["mean"] + state["step"] * (draws @ state["root"].T)


def advance(state: State, draws: Tensor, losses: Tensor) -> State:
    """Moves towards the better half of the candidates, at the usual rates."""
    (population, size), root = draws.shape, state["root"]
    ranks = torch.arange(1, population // 2 + 1).to(draws)
    shares = math.log((population + 1) / 2) - ranks.log()
    shares /= shares.sum()
    mass = float(1 / shares.square().sum())
    path_rate = (mass + 2) / (mass + size + 5)
    rank_one = 2 / ((size + 1.3) ** 2 + mass)
    rank_many = min(1 - rank_one, 2 * (mass - 2 + 1 / mass) / ((size + 2) ** 2 + mass))

    best = draws[losses.argsort()[: len(shares)]]
    move = shares @ best
    path = (1 - path_rate) * state["path"] + math.sqrt(mass * path_rate * (2 - path_rate)) * move
    directions = torch.cat([path[None], best])
    rates = torch.cat([shares.new_tensor([rank_one]), rank_many * shares]) / 2
    return {
        "mean": state["mean"] + state["step"] * (root @ move),
        "step": state["step"] * (path_rate / 2 * (path.square().mean() - 1)).exp(),
        "root": root.addmm(root @ directions.T * rates, directions, beta=1 - float(rates.sum())),
        "path": path,
    }
