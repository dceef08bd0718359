"""Class means and covariances from one pass over chunks of rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shiftguard.core.stats.precision import on_host

_BAND = 512


@dataclass(frozen=True)
class Moments:
    """Float64 moments over the classes that have rows. Covariances divide by the row count."""

    counts: Tensor  # [classes]
    class_means: Tensor  # [classes, width]
    mean: Tensor  # [width]
    total: Tensor  # [width, width]: covariance around the mean
    within: Tensor  # [width, width]: covariance around the class means
    # [width, rank], orthonormal. With it, the covariances are [rank, rank] in its coordinates.
    basis: Tensor | None = None

    @property
    def rows(self) -> int:
        return int(self.counts.sum())


def moments(chunks: Iterable[tuple[Tensor, Tensor]], classes: int) -> Moments:
    """`chunks` yields rows [n, width] with their labels [n], and must not be empty."""
    origin = None
    for values, labels in chunks:
        values, labels = on_host(values), labels.cpu()
        if origin is None:
            # Summing around a nearby origin keeps the final subtraction from cancelling.
            origin = values.mean(0)
            counts = origin.new_zeros(classes)
            sums = origin.new_zeros(classes, len(origin))
            scatter = origin.new_zeros(len(origin), len(origin))
        centred = values - origin
        counts += labels.bincount(minlength=classes)
        sums.index_add_(0, labels, centred)
        for start in range(0, len(origin), _BAND):  # the upper triangle is half the work
            band = slice(start, start + _BAND)
            scatter[band, start:].addmm_(centred[:, band].T, centred[:, start:])
    assert origin is not None
    rows = counts.sum()
    second = (scatter.triu() + scatter.triu(1).T) / rows
    sums, counts = sums[counts > 0], counts[counts > 0]
    class_means, mean = sums / counts[:, None], sums.sum(0) / rows
    return Moments(
        counts,
        class_means + origin,
        mean + origin,
        total=second - mean.outer(mean),
        within=second - class_means.T @ sums / rows,
    )


def moments_in_span(values: Tensor, labels: Tensor, classes: int) -> Moments:
    """For far fewer rows than dimensions: no matrix of width × width is formed."""
    values = on_host(values)
    origin = values.mean(0)
    basis, coordinates = torch.linalg.qr((values - origin).T)
    inner = moments([(coordinates.T, labels)], classes)
    class_means = inner.class_means @ basis.T + origin
    return replace(inner, class_means=class_means, mean=origin, basis=basis)
