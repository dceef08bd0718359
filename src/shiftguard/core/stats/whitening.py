"""Covariance shrinkage and whitening."""

import torch
from torch import Tensor


def ridge(
    covariance: Tensor, samples: int, shrinkage: float | None = None, width: int | None = None
) -> float:
    """The multiple of the identity to add to a covariance estimated from `samples` rows.

    Without a `shrinkage` share, it is the oracle approximating shrinkage of Chen, Wiesel, Eldar
    and Hero (arXiv 0907.4698), which needs nothing but the covariance. If that is given in a
    subspace, `width` is that of the whole space.
    """
    width = width or len(covariance)
    trace, squares = float(covariance.trace()), float(covariance.square().sum())
    if shrinkage is None:
        spread = (samples + 1) * (squares - trace**2 / width)
        shrinkage = (squares + trace**2) / spread if spread > 0 else 1.0
    shrinkage = min(shrinkage, 0.999)
    return shrinkage / (1 - shrinkage) * trace / width


def regularises(ridge: float, covariance: Tensor) -> bool:
    """Whether the ridge is more than rounding, so that it gives every direction a variance."""
    return ridge > 1e-10 * float(covariance.trace())


def whitener(covariance: Tensor, ridge: float = 0.0) -> Tensor:
    """A matrix A with AAᵀ = (covariance + ridge·I)⁺, so that x @ A is white."""
    if regularises(ridge, covariance):
        identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
        upper = torch.linalg.cholesky(covariance + ridge * identity, upper=True)
        inverse: Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
        return inverse
    # Dead ReLU units and a final LayerNorm leave directions without variance.
    variances, directions = torch.linalg.eigh(covariance)
    live = variances > 1e-10 * variances[-1].clamp_min(0)
    scaled: Tensor = directions[:, live] / variances[live].sqrt()
    return scaled
