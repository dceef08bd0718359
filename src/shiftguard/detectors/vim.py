"""ViM."""

from typing import Self

import torch
from torch import Tensor

from shiftguard.core import Reference, Signals
from shiftguard.core.stats.precision import on_host
from shiftguard.detectors._shared.level import logit_lift
from shiftguard.detectors.base import Detector
from shiftguard.errors import UnsoundError
from shiftguard.parts import Count, fitted

_SCALE_ROWS = 10_000  # for a, a ratio of two means


class ViM(Detector):
    """ViM: a virtual logit from the residual to the features' principal subspace.

    Wang et al., "ViM: Out-Of-Distribution with Virtual-logit Matching", arXiv 2203.10807.

        o = −W⁺b        r = ‖Rᵀ(h − o)‖, with R the minor eigenvectors of E[(h − o)(h − o)ᵀ]
        s = a·r − LSE(z)        a = mean top logit / mean r, over in-distribution rows

    Args:
        dimensions: Of the principal subspace. By default half the width of h, or half the number of
            rows if that is less.

    Raises:
        UnsoundError: `dimensions` leaves no residual, or the mean top logit is not positive.
    """

    name = "vim"
    dimensions: Count | None = None

    origin: Tensor = fitted()
    minor_axes: Tensor | None = fitted()
    principal_axes: Tensor | None = fitted()  # in their place, with few rows for the width
    scale: Tensor = fitted()

    def fit(self, data: Reference) -> Self:
        head, stats = data.linear_head(), data.moments()
        rank = min(len(stats.mean), len(data))
        kept = self.dimensions or rank // 2
        if kept >= rank:
            raise UnsoundError(f"vim's dimensions must be below {rank}, the rank of the features.")
        lift = data.shared(logit_lift)
        origin = -torch.linalg.pinv(on_host(head.weight)) @ (on_host(head.bias) + lift)
        offset, self.origin = stats.mean - origin, origin.to(head.weight)
        if stats.basis is None:
            axes = torch.linalg.eigh(stats.total + offset.outer(offset)).eigenvectors
            self.minor_axes = axes[:, : len(axes) - kept].to(head.weight).contiguous()
        else:
            basis, spanned = torch.linalg.qr(torch.cat([stats.basis, offset[:, None]], 1))
            second = spanned @ torch.block_diag(stats.total, offset.new_ones(1, 1)) @ spanned.T
            axes = torch.linalg.eigh(second).eigenvectors[:, len(second) - kept :]
            self.principal_axes = (basis @ axes).to(head.weight).contiguous()
        sample = data.sample(_SCALE_ROWS)
        top_logit = sample.map(lambda signals: signals.z.amax(1)).mean() + lift
        if top_logit <= 0:
            raise UnsoundError("vim needs a top logit that is positive on average. Choose auto.")
        self.scale = top_logit / sample.map(self._residual).mean().clamp_min(1e-12)
        return self

    def forward(self, signals: Signals) -> Tensor:
        return self.scale * self._residual(signals) - signals.z.logsumexp(1)

    def _residual(self, signals: Signals) -> Tensor:
        centred = signals.features - self.origin
        if self.principal_axes is None:
            assert self.minor_axes is not None
            residual = centred @ self.minor_axes
        else:
            residual = centred - centred @ self.principal_axes @ self.principal_axes.T
        return residual.square().sum(1).sqrt()
