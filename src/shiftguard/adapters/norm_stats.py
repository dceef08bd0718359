"""Test-time BatchNorm statistics."""

from shiftguard.adapters._shared.forked import BatchNormAdapter
from shiftguard.adapters.base import Feed
from shiftguard.core import Signals
from shiftguard.errors import UnsoundError
from shiftguard.models import TappedModel


class NormStats(BatchNormAdapter):
    """Normalises with each batch's own statistics. It keeps nothing, and needs no head.

    Schneider et al., "Improving robustness against common corruptions by covariate shift
    adaptation", arXiv 2006.16971. In every BatchNorm layer:

        mean = π·mean_source + (1 − π)·mean_batch,      and the same for the (biased) variance

    Args:
        prior: π. Default 0.
        min_rows: A batch of n rows uses a π of at least 1 − n / `min_rows`. Default 16.

    Raises:
        UnsoundError: The model has no BatchNorm layer with stored statistics.
    """

    name = "norm-stats"

    def bind(self, model: TappedModel) -> None:
        if all(layer.running_var is None for layer in model.batch_norms):
            raise UnsoundError(
                "norm-stats replaces the stored statistics of BatchNorm layers, and this model has "
                "none. Use neo or nctta."
            )
        self.fork(model)

    def forward(self, feed: Feed) -> Signals:
        return self.run(feed.inputs)

    @property
    def revision(self) -> int | None:
        return 0 if self.prior == 1 and not self.rows_interact else None
