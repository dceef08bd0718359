"""What every detector is."""

from typing import ClassVar, Self

import torch
from torch import Tensor

from shiftguard.core import Ragged, Reference, Signals
from shiftguard.errors import ShiftguardError, UnsoundError
from shiftguard.models import Need, TappedModel
from shiftguard.parts import Method, Registry

_HUGE = 1e30


class Detector(Method):
    """The base of the out-of-distribution detectors. It scores each row by itself.

    A higher score s means further out of distribution. In the detectors' formulas, h is the input
    of the linear head, z = Wh + b the logits, w_c a row of W, p = softmax(z), ŷ the predicted
    class, μ the mean in-distribution h, and LSE the log-sum-exp.

    Attributes:
        needs_head: Whether it needs a linear head whose classes exclude each other. If so, a model
            without one is refused with an `UnsoundError`. Default true.
        needs_weights: With `needs_head`, false says that the logits are enough, so that the head
            need not be linear. Default true.
        extra_passes: Whether it runs the model again, so that `compare` tries it only on request.
            Default false.
    """

    role = "detector"
    needs_head: ClassVar[bool] = True
    needs_weights: ClassVar[bool] = True
    extra_passes: ClassVar[bool] = False

    def check(self, model: TappedModel) -> None:
        """Refuses a model that the method cannot serve.

        Args:
            model: The guard's model, with its probe if it has one.

        Raises:
            UnsoundError: The method's assumptions do not hold for this model.
        """
        if self.needs_head and self.needs_weights:
            model.softmax_head(self.name)
        elif self.needs_head:
            model.softmax_classes(self.name)

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        """Names what the method wants in `Signals.extras`, such as token states or gradients.

        Args:
            model: The guard's model, perhaps before a probe exists.

        Returns:
            What every pass must gather. By default nothing.

        Raises:
            UnsoundError: The model cannot give it.
        """
        return ()

    def wishes(self, model: TappedModel) -> tuple[Need, ...]:
        """Names what the method can use but can do without.

        Args:
            model: The guard's model, perhaps before a probe exists.

        Returns:
            What `fit` gathers too, where that is cheap: token states for a small corpus that has
            no labels, and pooled layers. By default nothing.
        """
        return ()

    def reads_outliers(self, data: Reference) -> bool:
        """Tells whether `fit` itself learns from `data.outliers`.

        Args:
            data: As for `fit`.

        Returns:
            By default false. The guard then raises the score of rows that are like them.
        """
        return False

    def fit(self, data: Reference) -> Self:
        """Sets the `fitted()` fields.

        Args:
            data: In-distribution rows. The calibration rows are never among them.

        Returns:
            The detector itself.

        Raises:
            UnsoundError: The method's assumptions do not hold for this data.
        """
        return self

    def forward(self, signals: Signals) -> Tensor:
        """Scores a batch, in pure tensor code, so that it can be compiled and exported.

        Args:
            signals: The batch's features and logits, and what `needs` asked for.

        Returns:
            A score for each row. Higher means further out of distribution.
        """
        raise NotImplementedError

    def score(self, signals: Signals) -> Tensor:
        """What the guard takes from `forward`: floats, with infinities made very large numbers.

        Args:
            signals: Of a batch.

        Returns:
            One score for each row.

        Raises:
            ShiftguardError: `forward` returns something else than one number for each row.
        """
        scores: Tensor = self(signals)
        if not (isinstance(scores, Tensor) and scores.ndim == 1):
            found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else "no tensor"
            raise ShiftguardError(f"{self}: forward must return [rows], and returns {found}.")
        wide = scores.dtype in (torch.float32, torch.float64)
        return (scores if wide else scores.to(signals.features.dtype)).clamp(-_HUGE, _HUGE)

    def contributions(self, signals: Signals) -> dict[str, Tensor]:
        """Tells what raised each row's score, if the detector has several parts.

        Args:
            signals: As for `forward`.

        Returns:
            For each cause, in plain words, what it adds to each row's score above that of a
            typical normal row. By default nothing.
        """
        return {}

    @property
    def explains(self) -> bool:
        """Whether `explain` works."""
        return False

    def explain(self, signals: Signals) -> Ragged:
        """Deals each row's score out to its tokens, if the detector `explains`.

        Args:
            signals: As for `forward`.

        Returns:
            What each token of the input adds to its row's score.
        """
        raise NotImplementedError

    @property
    def has_heatmap(self) -> bool:
        """Whether `heatmap` works."""
        return False

    def heatmap(self, signals: Signals) -> Tensor:
        """Shows where each image is odd, in pure tensor code, if the detector `has_heatmap`.

        Args:
            signals: As for `forward`.

        Returns:
            [rows, down, across], over the whole image. Higher means further out of distribution.
        """
        raise NotImplementedError


registry = Registry(Detector)


def has_negative_features(data: Reference, rows: int = 256) -> bool:
    return bool(data.sample(rows).map(lambda signals: signals.features.amin(1)).min() < 0)


def require_non_negative(data: Reference, method: str) -> None:
    if has_negative_features(data):
        raise UnsoundError(
            f"{method} assumes non-negative features, as after a ReLU, and this model's are "
            "signed. Choose another detector, such as auto or mahalanobis++."
        )
