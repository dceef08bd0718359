"""What the guard says about each row."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core.signals import HEATMAP, spread
from shiftguard.guard.step import UNJUDGED

if TYPE_CHECKING:
    import pandas

NO_HEATMAP = "This guard gives no heatmap. Fit it with the detector patchcore, on images."


@dataclass(frozen=True)
class Judged:
    """One batch on its way to a verdict."""

    sources: Sequence[str]
    errors: Sequence[str | None]
    ran: Sequence[bool]  # the rows that reached the model, which are those of `columns`
    texts: Sequence[str | None] | None = None
    explanations: Sequence[Any] | None = None
    columns: dict[str, Tensor] = field(default_factory=dict)

    def part(self, start: int, stop: int) -> "Judged":
        ran = slice(sum(self.ran[:start]), sum(self.ran[:stop]))
        lists = (self.sources, self.errors, self.ran, self.texts, self.explanations)
        columns = {name: x[ran] for name, x in self.columns.items() if ran.start < ran.stop}
        rows: Any = (x and x[start:stop] for x in lists)
        return dataclasses.replace(Judged(*rows), columns=columns)


@dataclass(frozen=True, repr=False)
class Verdict:
    """What a guard says of each row, in input order, on the CPU. What does not apply is None.

    Attributes:
        source: A path, a file with its line, or a position.
        text: The row's text, for a text model.
        label: The model's answer, as an index into `guard.classes`; −1 with an error.
        label_name: That class's name.
        confidence: Its softmax probability.
        logits: The model's own or, with an adapter, the adapted ones.
        score: The detector's. Higher is further out of distribution.
        p_value: Conformal: the share of in-distribution inputs that are at least as odd.
        unknown: Whether `p_value` is at most `guard.p_threshold`, or the row has an error.
        calibrated: False where the false-alarm promise does not reach the row.
        explanation: For a flagged text, the tokens that drove its score.
        heatmap: From a detector that scores patches, [rows, down, across]. Each row's covers all
            of the upright image, so stretch it to that size. It is NaN for a row with an error.
        error: None, or why the row could not be judged.
    """

    source: list[str]
    text: list[str | None] | None = None
    label: Tensor | None = None
    label_name: list[str | None] | None = None
    confidence: Tensor | None = None
    logits: Tensor | None = None
    score: Tensor | None = None
    p_value: Tensor | None = None
    unknown: Tensor | None = None
    calibrated: Tensor | None = None
    explanation: list[Any] | None = None
    error: list[str | None] = field(default_factory=list)
    heatmap: Tensor | None = None

    @classmethod
    def of(
        cls, batches: Sequence[Judged], names: Sequence[str], classes: Sequence[str] | None
    ) -> "Verdict":
        """Joins judged batches. `names` are the tensor columns that apply."""
        errors = [error for batch in batches for error in batch.errors]
        ran = torch.tensor([row for batch in batches for row in batch.ran], dtype=torch.bool)
        fields: dict[str, Any] = {}
        for name in names:
            fill, dtype = UNJUDGED[name]
            empty = torch.empty((0, len(classes or ())) if name == "logits" else (0,), dtype=dtype)
            parts = [b.columns[name] for b in batches if b.columns]
            values = _one_size(parts) if name == HEATMAP else torch.cat(parts or [empty])
            fields[name] = spread(values, ran, fill)
        if "label" in fields and classes:
            fields["label_name"] = [
                classes[x] if x >= 0 else None for x in fields["label"].tolist()
            ]
        if any(batch.texts is not None for batch in batches):
            fields["text"] = [x for b in batches for x in b.texts or [None] * len(b.errors)]
        if any(batch.explanations is not None for batch in batches):
            fields["explanation"] = [
                x for b in batches for x in b.explanations or [None] * len(b.errors)
            ]
        return cls(
            [source for batch in batches for source in batch.sources], error=errors, **fields
        )

    def __len__(self) -> int:
        return len(self.source)

    def columns(self, logits: bool = False, heatmap: bool = False) -> dict[str, Any]:
        """The verdict as a table.

        Args:
            logits: Whether to include them.
            heatmap: Likewise.

        Returns:
            The fields that apply, as lists and NumPy arrays.
        """
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name, wanted in ("logits", logits), (HEATMAP, heatmap):
            values[name] = (
                list(values[name].numpy()) if wanted and values[name] is not None else None
            )
        return {
            name: value.numpy() if isinstance(value, Tensor) else value
            for name, value in values.items()
            if value is not None
        }

    def to_pandas(self, logits: bool = False) -> "pandas.DataFrame":
        """The verdict as a DataFrame.

        Args:
            logits: Whether to include them.

        Returns:
            One row for each input, with the fields that apply.
        """
        import pandas

        return pandas.DataFrame(self.columns(logits))

    def __repr__(self) -> str:
        unknown = "" if self.unknown is None else f", {int(self.unknown.sum())} unknown"
        errors = sum(error is not None for error in self.error)
        return f"<Verdict: {len(self)} rows{unknown}, {errors} with errors>"


def _one_size(heatmaps: list[Tensor]) -> Tensor:
    """They differ only if the batches do, in the size of what the model is given."""
    if not heatmaps:
        return torch.empty(0, 1, 1)
    size = max((x.shape[1:] for x in heatmaps), key=torch.Size.numel)
    return torch.cat([F.interpolate(x[:, None], size, mode="bilinear")[:, 0] for x in heatmaps])
