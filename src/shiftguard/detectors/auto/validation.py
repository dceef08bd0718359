"""A validation split inside the fitting rows. They score their own rows too low, so some rows
are set aside."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shiftguard.core import Head, Reference, Signals
from shiftguard.detectors.base import Detector

_FITTING_ROWS = 10_000
_ASIDE_ROWS = 2000
ENOUGH_ROWS = 20


@dataclass(frozen=True)
class ValidationSplit:
    fitting: Reference
    known: Reference
    unknown: Reference | None

    @classmethod
    def of(cls, data: Reference) -> "ValidationSplit":
        """Rows that the model was not trained on are the first to be set aside."""
        order, unseen = data.shuffled(), int(data.held_out.sum())
        order = order[data.held_out[order].argsort(descending=True, stable=True)]
        count = min(_ASIDE_ROWS, max(1, len(data) // 4), max(unseen, ENOUGH_ROWS))
        fitting = data[order[count:].sort().values].sample(_FITTING_ROWS)
        unknown = data.outliers and data.outliers.sample(_ASIDE_ROWS)
        return cls(replace(fitting, outliers=None), data[order[:count].sort().values], unknown)

    def with_classes_left_out(self) -> "ValidationSplit | None":
        """A quarter of the classes become the unknowns, and lose their rows of the head."""
        head, present = self.fitting.head, self.fitting.labels.unique()
        drawn = torch.randperm(len(present), generator=torch.Generator().manual_seed(0))
        kept = ~torch.isin(torch.arange(self.fitting.classes), present[drawn[: len(present) // 4]])
        columns = kept.to(self.fitting.device)
        smaller = head and Head(head.weight[columns], head.bias[columns], head.has_bias)
        parts = (
            self.fitting[kept[self.fitting.labels]],
            self.known[kept[self.known.labels]],
            self.known[~kept[self.known.labels]],
        )
        if min(map(len, parts)) < ENOUGH_ROWS:
            return None

        def under_smaller_head(data: Reference) -> Reference:
            data = data.sample(_ASIDE_ROWS)
            features = data.map(lambda signals: signals.features)
            labels = (kept.cumsum(0) - 1).clamp_min(0)[data.labels]
            logits = smaller(features) if smaller else data.map(lambda x: x.z[:, columns])
            return Reference.of(Signals(features, logits), labels, smaller)

        return ValidationSplit(*map(under_smaller_head, parts))

    def scores(self, members: Sequence[Detector]) -> tuple[Tensor, Tensor]:
        """Of the known and of the unknown rows, each [rows, members]."""
        trained = [member.fresh().fit(self.fitting) for member in members]

        def score(signals: Signals) -> Tensor:
            return torch.stack([member(signals) for member in trained], 1)

        known = self.known.map(score)
        return known, self.unknown.map(score) if self.unknown else known[:0]
