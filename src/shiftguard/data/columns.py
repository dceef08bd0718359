"""Which columns of a table hold the input, the label and the group."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shiftguard.data.batch import Row
from shiftguard.errors import require
from shiftguard.modalities import Modality


def canonical(name: object) -> str:
    """Column and class names match whatever their case and word separators."""
    return " ".join(str(name).casefold().replace("_", " ").replace("-", " ").split())


@dataclass(frozen=True)
class Columns:
    modality: Modality
    input: str | None = None
    label: str | None = None
    group: str | None = None

    @property
    def input_names(self) -> list[str]:
        return [self.input] if self.input else list(self.modality.columns)

    def has_input(self, header: Iterable[str]) -> bool:
        return not set(map(canonical, header)).isdisjoint(map(canonical, self.input_names))

    def find(self, header: Iterable[str], where: str, keywords: bool = False) -> dict[str, str]:
        """The table's own column name for each field of `Row` that it has.

        With `keywords`, the other columns are a model's keyword tensors, and make up the input.
        """
        header = list(header)
        labels = [self.label] if self.label else ["label", "labels"] if keywords else ["label"]
        wanted = {"item": self.input_names, "label": labels, "group": [self.group or "group"]}
        if not self.label:
            wanted["label_name"] = ["label_name"]
        found = {}
        for field, names in wanted.items():
            matches = [name for name in header if canonical(name) in map(canonical, names)]
            require(len(matches) < 2, f"{where} has the columns {matches}. Keep one of them.")
            if matches:
                found[field] = matches[0]
        listed = ", ".join(map(repr, header[:12])) or "none"
        require(
            "item" in found or keywords,
            f"{where} has no column {' or '.join(map(repr, self.input_names))}; its columns are "
            f"{listed}. Name the right one with --input-column or sg.Data(..., input_column=...).",
        )
        for field, name in (("label", self.label), ("group", self.group)):
            require(
                field in found or not name,
                f"{where} has no column {name!r}; its columns are {listed}.",
            )
        return found

    def require_no_group(self, where: str) -> None:
        """For data without columns."""
        require(
            not self.group,
            f"{where} has no columns, so none is {self.group!r}. List the inputs in a table, or "
            "pass one id for each row with sg.Data(..., groups=[...]).",
        )

    def row(
        self, record: Mapping[str, Any], found: Mapping[str, str], source: str, folder: Path
    ) -> Row:
        """Image paths in a table are relative to its `folder`."""
        fields = {field: record.get(column) for field, column in found.items()}
        item = fields.pop("item")
        if isinstance(item, Mapping):  # the image struct of Hugging Face datasets
            item = item.get("bytes") or item.get("path")
        return Row(self.modality.from_cell(item, folder), source, **fields)
