"""What GradPCA (arXiv 2505.16017) and FOLD (arXiv 2606.29952) assume of a model, measured."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Reference, plain_tensors
from shiftguard.core.stats.ranks import auroc
from shiftguard.core.stats.sampling import permutation
from shiftguard.data import open_data
from shiftguard.detectors import GradPCA
from shiftguard.errors import require
from shiftguard.guard.fitting import Job, read_rows
from shiftguard.models.loading import ModelLike, load_model
from shiftguard.models.tap import submodule

_KERNEL_ROWS, _KERNEL_VALUES = 1000, 2**25
_FEW_ROWS = 20
# Both are needed. A head's top-logit gradients of two classes are orthogonal even for pure noise.
_LEAST_SEPARATION, _LEAST_RETAINED = 0.9, 1 / 3


@dataclass(frozen=True)
class NtkAlignment:
    """How far a model's neural tangent kernel has the block structure that GradPCA rests on.

    Args:
        same_class: The mean cosine of two centred gradients of one class. NaN without such a pair.
        other_class: That of two classes.
        retained: The median share of a gradient inside the subspace of other rows' class means.
        separation: The AUROC at telling a third of the classes, left out of that subspace, from
            the others. NaN with fewer than three classes, whose subspace is only a line.
    """

    same_class: float
    other_class: float
    retained: float
    separation: float

    @property
    def aligned(self) -> bool:
        """Whether `separation` is 0.9 or more, and `retained` a third. If not, do not trust
        GradPCA. True is no promise, since unknown rows may align too."""
        return self.separation >= _LEAST_SEPARATION and self.retained >= _LEAST_RETAINED

    def __str__(self) -> str:
        verdict = (
            "GradPCA's assumption holds."
            if self.aligned
            else "Do not trust GradPCA here. Add rows or classes, or use auto."
        )
        separation = (
            "three classes are needed to leave one out"
            if math.isnan(self.separation)
            else f"tell left-out classes apart with an AUROC of {self.separation:.0%}"
        )
        return (
            f"Gradients have a cosine of {self.same_class:.2f} within a class and "
            f"{self.other_class:.2f} between. The class means span {self.retained:.0%} of one, and "
            f"{separation}. {verdict}"
        )


def ntk_alignment(
    model: ModelLike, data: Any, detector: GradPCA | None = None, **options: Any
) -> NtkAlignment:
    """Tells, from normal data alone, whether GradPCA can work on a model.

    Args:
        model: A hub name, a model folder or an `nn.Module`. It is never modified.
        data: In-distribution data. Each half is measured against the other's class means.
        detector: Whose scalar and layers to take. By default `GradPCA()`.
        **options: Those of `Guard` that describe a model, such as `preprocess` and `device`.

    Returns:
        The measures, which print as a verdict.

    Raises:
        ShiftguardError: The data is unreadable, or has fewer than 20 rows.
        UnsoundError: GradPCA refuses this model or data.
    """
    require(isinstance(detector, GradPCA | None), "detector must be a sg.detectors.GradPCA.")
    detector = detector.fresh() if detector else GradPCA()
    tapped = load_model(model, **options)
    source = open_data(data, tapped.modality, tapped.classes)
    job = Job(source, needs=detector.needs(tapped), checked=[detector])
    with plain_tensors():
        rows = read_rows(tapped, job).fitting
        require(len(rows) >= _FEW_ROWS, f"This takes {_FEW_ROWS} rows, and has {len(rows)}.")
        first = rows.shuffled() < len(rows) // 2
        scores = [rows[~half].map(detector.fit(rows[half])) for half in (first, ~first)]
        separation = _separation(detector.fresh(), rows, first)
        layers = (submodule(tapped.module, path) for path in detector.layers)
        values = sum(x.numel() for layer in layers for x in layer.parameters())
        values *= rows.classes if detector.aggregation == "vector" else 1
        count = max(_FEW_ROWS, min(_KERNEL_ROWS, _KERNEL_VALUES // max(1, values)))
        cosines = _mean_cosines(detector, rows.sample(count))
    return NtkAlignment(*cosines, 1 - float(torch.cat(scores).median()), separation)


def _separation(detector: GradPCA, rows: Reference, fitting: Tensor) -> float:
    """`retained` alone misleads: with many classes their means span any gradient."""
    classes, sizes = rows.labels.unique(return_counts=True)
    # A few wrong predictions are no class, and are told apart for being odd.
    if (sizes >= rows.labels.bincount()[rows.labels].median() / 10).sum() < 3:
        return math.nan
    found = []
    classes = classes[permutation(len(classes))]
    for third in range(3):
        out = torch.isin(rows.labels, classes[third::3])
        known, unknown = rows[~fitting & ~out], rows[~fitting & out]
        if len(known) and len(unknown) and len(rows.labels[fitting & ~out].unique()) > 1:
            detector.fit(rows[fitting & ~out])
            found.append(auroc(known.map(detector), unknown.map(detector)))
    return fmean(found) if found else math.nan


def _mean_cosines(detector: GradPCA, rows: Reference) -> tuple[float, float]:
    kernel = detector.kernel(rows.signals())
    centred = kernel - kernel.mean(0) - kernel.mean(1, keepdim=True) + kernel.mean()
    lengths = centred.diagonal().clamp_min(1e-300).sqrt()
    cosines, same = centred / lengths / lengths[:, None], rows.labels[:, None] == rows.labels
    return float(cosines[same.triu(1)].mean()), float(cosines[~same].mean())


def hessian_spectrum(
    features: Tensor, weight: Tensor, bias: Tensor | None, alpha: float = 0.0
) -> Tensor:
    """The eigenvalues whose sum is FOLD's trace: of Wᵀ(diag p − ppᵀ)W, at h / ‖h‖^α.

    Args:
        features: [rows, width], the head's input.
        weight: [classes, width], the head's.
        bias: [classes], the head's, or None if it has none.
        alpha: α, from 0 (no normalisation) to 1 (unit length).

    Returns:
        [rows, min(classes, width)], the largest first. All the other eigenvalues are 0.

    Raises:
        ShiftguardError: There are no rows, the shapes do not match, a value is not finite, or α is
            out of its range.
    """
    bias = torch.zeros(len(weight)) if bias is None else bias
    features, weight, bias = (
        torch.as_tensor(x).detach().cpu().double() for x in (features, weight, bias)
    )
    require(0 <= alpha <= 1, f"alpha must be from 0 to 1, and is {alpha}.")
    require(
        features.ndim == 2 and len(features) and weight.shape == (len(bias), features.shape[1]),
        f"The features have the shape {tuple(features.shape)}, and the head's weight "
        f"{tuple(weight.shape)}. Pass [rows, width] and [classes, width].",
    )
    finite = all(x.isfinite().all() for x in (features, weight, bias))
    require(finite, "The features or the head have a NaN or an infinity. Leave those rows out.")
    scaled = features / features.norm(dim=1, keepdim=True).clamp_min(1e-7) ** alpha
    # The Hessian is the covariance of the head's rows under p.
    factors = (
        p.sqrt()[:, None] * (weight - p @ weight) for p in F.linear(scaled, weight, bias).softmax(1)
    )
    return torch.stack([torch.linalg.svdvals(factor).square() for factor in factors])
