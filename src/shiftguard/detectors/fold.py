"""FOLD and AutoFold."""

from typing import Literal, Self

import torch
from torch import Tensor

from shiftguard.core import Head, Reference, Signals
from shiftguard.core.head import Separation
from shiftguard.core.stats.precision import on_host
from shiftguard.core.stats.products import linear
from shiftguard.core.stats.ranks import auroc
from shiftguard.core.stats.sampling import permutation
from shiftguard.detectors._shared.shaping import ash, feature_percentile
from shiftguard.detectors.base import Detector, require_non_negative
from shiftguard.parts import Percentile, Share, fitted

ALPHAS = [step / 100 for step in range(1, 101)]
_UNSEARCHED_ALPHA = 0.1  # the authors' starting value; the search needs three classes
_MASKED_CLASSES = 20
_SEARCH_ROWS = 2000
_FLOOR = 1e-7


class Fold(Detector):
    """FOLD: the curvature of the loss in feature space.

    Park et al., "Exploiting Local Flatness for Efficient Out-of-Distribution Detection", arXiv
    2606.29952.

        h̃ = h / ‖h‖^α        p = softmax(W h̃ + b)        w̄ = Wᵀp
        τ = trace Wᵀ(diag p − ppᵀ)W = Σ_c p_c ‖w_c‖² − ‖w̄‖²        s = log τ − log ν

    Args:
        alpha: α, above 0 and at most 1. The default, None, is AutoFold: the best of 0.01 to 1 at
            finding up to 20 classes whose logit is masked, on up to 2,000 rows. With two classes it
            is 0.1.
        variant: "plain", the default; "react" (FOLD-R), which first clips h as ReAct does; or "ash"
            (FOLD-A), which first applies ASH-B.
        divisor: ν is 1 ("none"), ‖w̄‖² ("weight") or ‖h̃‖² ("feature"). The default, None, is
            "none" for FOLD-R and else "weight".
        percentile: Of FOLD-R's clipping or FOLD-A's pruning. Default 90.

    Raises:
        UnsoundError: FOLD-A gets signed features, such as a transformer's.

    Examples:
        >>> import torch, shiftguard as sg
        >>> guard = sg.Guard(torch.nn.Linear(8, 3), detector=sg.detectors.Fold(alpha=0.2))
        >>> verdict = guard.fit(torch.randn(200, 8))(torch.randn(5, 8))
    """

    name = "fold"
    wide_on_cpu = ("search",)
    alpha: Share | None = None
    variant: Literal["plain", "react", "ash"] = "plain"
    divisor: Literal["none", "weight", "feature"] | None = None
    percentile: Percentile = 90.0

    head: Head = fitted()
    separation: Separation = fitted()
    ceiling: Tensor | None = fitted()
    chosen_alpha: float = fitted()
    search: Tensor | None = fitted()  # AutoFold's mean AUROC at each of ALPHAS

    def fit(self, data: Reference) -> Self:
        self.head, self.separation = data.linear_head(), data.separation()
        if self.variant == "react":
            self.ceiling = data.shared(feature_percentile, self.percentile)
        elif self.variant == "ash":
            require_non_negative(data, "FOLD-A")
        self.chosen_alpha = self.alpha or _UNSEARCHED_ALPHA
        if self.alpha is None and self.head.classes >= 3 and len(data.labels.unique()) >= 2:
            self.search = self._search(data.sample(_SEARCH_ROWS))
            self.chosen_alpha = ALPHAS[int(self.search.argmax())]
        return self

    def forward(self, signals: Signals) -> Tensor:
        features = self._shaped(signals.features)
        scaled = features / _length(features) ** self.chosen_alpha
        log_trace, mean_row = self.log_trace(linear(scaled, self.head.weight, self.head.bias))
        return log_trace - self._log_divisor(mean_row.square().sum(1), scaled.square().sum(1))

    def log_trace(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """log τ and w̄. Taken around the top class j, τ survives a saturated softmax:

        τ = m (Σ_c π_c ‖w_c − w_j‖² − m ‖Wᵀπ − w_j‖²), with mass m and softmax π of the rest.
        """
        top, label = logits.max(1, keepdim=True)
        rest = logits.scatter(1, label, -torch.inf)
        odds = rest.logsumexp(1, keepdim=True) - top
        log_mass = odds - torch.logaddexp(odds, torch.zeros_like(odds))
        mass, top_row = log_mass.exp(), self.head.weight[label[:, 0]]
        # Subnormal probabilities add nothing, and slow the product down a hundredfold.
        others = torch.threshold(rest.softmax(1), 1e-30, 0)
        pull = others @ self.head.weight - top_row
        spread = (others * self.separation(label[:, 0])).sum(1) - mass[:, 0] * pull.square().sum(1)
        return log_mass[:, 0] + spread.clamp_min(1e-37).log(), top_row + mass * pull

    def _shaped(self, features: Tensor) -> Tensor:
        if self.variant == "ash":
            return ash(features, self.percentile, "b")
        return features if self.ceiling is None else features.minimum(self.ceiling)

    def _log_divisor(self, mean_row_square: Tensor, feature_square: Tensor) -> Tensor | float:
        divisor = self.divisor or ("none" if self.variant == "react" else "weight")
        if divisor == "none":
            return 0.0
        return (mean_row_square if divisor == "weight" else feature_square).clamp_min(_FLOOR).log()

    def _search(self, data: Reference) -> Tensor:
        features = self._shaped(data.signals().features)
        masked = _classes_to_mask(data.labels).to(data.device)
        unscaled, length = features @ self.head.weight.T, _length(features)
        curve = []
        for alpha in ALPHAS:
            logits = unscaled / length**alpha + self.head.bias
            log_trace, mean_row_square = self._with_each_masked(logits, masked)
            scores = log_trace - self._log_divisor(mean_row_square, length.cpu() ** (2 - 2 * alpha))
            pairs = zip(scores.T, data.labels == masked.cpu()[:, None], strict=True)
            curve.append(sum(auroc(score[~out], score[out]) for score, out in pairs) / len(masked))
        return torch.tensor(curve, dtype=torch.float64)

    def _with_each_masked(self, logits: Tensor, masked: Tensor) -> tuple[Tensor, Tensor]:
        """log τ and ‖w̄‖², each [rows, masked]. Masking one class is a rank-one update."""
        log_trace, mean_row = map(on_host, self.log_trace(logits))
        weights = on_host(self.head.weight[masked])
        log_p = on_host(logits.log_softmax(1)[:, masked])
        p, own = log_p.exp(), mean_row.square().sum(1, keepdim=True)
        inner, lengths = mean_row @ weights.T, weights.square().sum(1)
        removed = (log_p - log_trace[:, None]).exp() * (lengths - 2 * inner + own) / (1 - p)
        log_traces = log_trace[:, None] + ((1 - removed) / (1 - p)).clamp_min(1e-300).log()
        squares = (own - 2 * p * inner + p.square() * lengths) / (1 - p).square()
        # The update cancels for a row's two leading classes, so those are computed afresh.
        row, column = (logits.topk(2).indices[:, :, None] == masked).any(1).nonzero().T
        exact, exact_row = self.log_trace(logits[row].scatter(1, masked[column, None], -torch.inf))
        row, column = row.cpu(), column.cpu()
        log_traces[row, column] = on_host(exact)
        squares[row, column] = on_host(exact_row.square().sum(1))
        return log_traces, squares


def _length(features: Tensor) -> Tensor:
    return features.square().sum(1, keepdim=True).sqrt().clamp_min(_FLOOR)


def _classes_to_mask(labels: Tensor) -> Tensor:
    """A seeded draw, from classes with three rows or more as far as there are any."""
    classes, counts = labels.unique(return_counts=True)
    order = permutation(len(classes))
    preferred = counts[order].clamp_max(3).argsort(descending=True, stable=True)
    return torch.take(classes, order[preferred[:_MASKED_CLASSES]])
