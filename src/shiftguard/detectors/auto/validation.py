"""A validation split inside the fitting rows. They score their own rows too low, so some rows
are set aside."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shiftguard.core import Head, Reference, Signals
from shiftguard.core.stats.sampling import permutation
from shiftguard.detectors.auto.columns import with_features_alone
from shiftguard.detectors.base import Detector
from shiftguard.models.probe import fit_probe

_FITTING_ROWS = 10_000
_ASIDE_ROWS = 2000
_FOLDS, _FOLD_CLASSES = 4, 160
_FOLD_ROWS, _FOLD_TEST_ROWS = 1500, 500
ENOUGH_ROWS = 20


@dataclass(frozen=True)
class ValidationSplit:
    fitting: Reference
    known: Reference
    unknown: Reference | None = None

    @classmethod
    def of(cls, data: Reference) -> "ValidationSplit":
        """Rows that the model was not trained on are the first to be set aside."""
        order, unseen = data.shuffled(), int(data.held_out.sum())
        order = order[data.held_out[order].argsort(descending=True, stable=True)]
        count = min(_ASIDE_ROWS, max(1, len(data) // 4), max(unseen, ENOUGH_ROWS))
        fitting = data[order[count:].sort().values].sample(_FITTING_ROWS)
        return cls(fitting, data[order[:count].sort().values])

    def with_classes_left_out(self) -> Iterator["ValidationSplit"]:
        """Each quarter of the classes is unknown in turn."""
        present = self.fitting.labels.unique()
        order = permutation(len(present))
        drawn = present[order[:_FOLD_CLASSES]]
        for left_out in drawn.tensor_split(min(_FOLDS, len(drawn))):
            kept = drawn[~torch.isin(drawn, left_out)].sort().values
            fitting = self.fitting[torch.isin(self.fitting.labels, kept)].balanced(_FOLD_ROWS)
            known = self.known[torch.isin(self.known.labels, kept)]
            unknown = self.known[torch.isin(self.known.labels, left_out)]
            if len(kept) > 1 and min(len(fitting), len(known)) >= ENOUGH_ROWS and len(unknown):
                head = _head_for(fitting, kept)
                parts = fitting, known.sample(_FOLD_TEST_ROWS), unknown.sample(_FOLD_TEST_ROWS)
                yield ValidationSplit(*(_of_classes(part, kept, head) for part in parts))

    def scores(self, members: Sequence[Detector]) -> tuple[Tensor, Tensor]:
        """Of the known and of the unknown rows, each [rows, members]."""
        trained = [member.fresh().fit(self.fitting) for member in members]

        def score(signals: Signals) -> Tensor:
            return torch.stack([member.score(signals) for member in trained], 1)

        known = self.known.map(score)
        return known, self.unknown.map(score) if self.unknown else known[:0]


def _head_for(data: Reference, kept: Tensor) -> Head | None:
    """A probe is learnt again, and so has never seen the others. A model's own head loses rows."""
    if data.head and data.probed:
        labels = torch.searchsorted(kept, data.labels)
        return fit_probe(data.map(lambda signals: signals.features), labels)
    head, rows = data.head, kept.to(data.device)
    return head and Head(head.weight[rows], head.bias[rows], head.has_bias)


def _of_classes(data: Reference, kept: Tensor, head: Head | None) -> Reference:
    signals = with_features_alone(data)
    logits = head(signals.features) if head else signals.z[:, kept.to(data.device)]
    labels = torch.searchsorted(kept, data.labels).clamp_max(len(kept) - 1)
    return Reference.of(replace(signals, logits=logits), labels, head)
