"""Which columns of a table hold the input, the label and the group."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from shiftguard.data.batch import Row, Source
from shiftguard.data.options import Data
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities import Modality, Texts
from shiftguard.modalities.text.rows import conversation_of, pair_of
from shiftguard.modalities.vectors import NamedVectors

NAME_THE_INPUT = "Name the right one with --input-column or sg.Data(..., input_column=...)."
_NO_FEATURES = ("label", "label name", "group", "", "unnamed: 0", "index level 0")  # pandas' index
_LIKELY_LABEL = re.compile(
    r"((true|gold|coarse|fine) )?(labels?|class(es)?|category|intent|target|topic|tag|sentiment|y"
    r"|species|diagnosis|ground truth)( (name|id|text))?"
)
_JSON_LIST = re.compile(r"\s*\[\s*[{\]]")
_WORDS = dict.fromkeys(("", "na", "n/a", "#n/a", "null"), math.nan) | {"true": 1.0, "false": 0.0}


def canonical(name: object) -> str:
    """Column and class names match whatever their case and word separators."""
    return " ".join(str(name).casefold().replace("_", " ").replace("-", " ").split())


@dataclass(frozen=True)
class Layout:
    """The columns that one table has."""

    modality: Modality
    fields: dict[str, Any]  # the table's own column name for each field of `Row` that it has
    features: list[Any]  # the columns that make up the input, where no one column holds it
    likely_label: str | None = None
    holds_messages: bool = False

    def describing(self, source: Source) -> Source:
        return replace(source, features=self.feature_names, likely_label=self.likely_label)

    @property
    def used(self) -> list[Any]:
        return list(dict.fromkeys([*self.fields.values(), *self.features]))

    @property
    def feature_names(self) -> list[str] | None:
        return None if _are_numbered(self.features) else list(map(str, self.features))

    def row(self, record: Mapping[Any, Any], source: str, folder: Path) -> Row:
        """Image paths in a table are relative to its `folder`."""
        fields = {field: record[column] for field, column in self.fields.items()}
        if self.features:
            return Row(self._vector(record, source), source, **fields)
        item = fields.pop("item")
        if "second" in fields:
            texts = (self.modality.from_cell(x, folder) for x in (item, fields.pop("second")))
            return Row(pair_of(*texts), source, **fields)
        # A column of that name may hold plain texts too.
        if self.holds_messages and (not isinstance(item, str) or _JSON_LIST.match(item)):
            return Row(conversation_of(item), source, **fields)
        if isinstance(item, Mapping) and not isinstance(
            self.modality, Texts
        ):  # the image struct of Hugging Face datasets
            item = item.get("bytes") or item.get("path")
        return Row(self.modality.from_cell(item, folder), source, **fields)

    def _vector(self, record: Mapping[Any, Any], source: str) -> Any:
        first, *others = (record[name] for name in self.features)
        if not others and np.ndim(first):  # one column of whole vectors
            return first
        return np.array([_number(record[name], name, source) for name in self.features])


def _are_numbered(names: list[Any]) -> bool:
    return all(str(name).isdigit() for name in names)


def _number(cell: Any, column: Any, source: str) -> float:
    try:
        if isinstance(cell, str):
            return float(_WORDS.get(cell.strip().lower(), cell))
        return math.nan if cell is None else float(cell)
    except (TypeError, ValueError):
        raise ShiftguardError(
            f"Row {source} has {cell!r:.40} in the column {column!r}, and this model takes only "
            "numbers, written like 1234.5. Mend the cell, drop the column, or name it with "
            "--label-column, --group-column or --input-column. For images or texts, pass "
            "preprocess=."
        ) from None


@dataclass(frozen=True)
class Columns:
    """The columns that the user asks for."""

    modality: Modality
    input: str | None = None
    label: str | None = None
    group: str | None = None
    ignored: tuple[str, ...] = ()  # fields whose column may be missing
    pair: str | None = None
    classes: tuple[str, ...] = ()  # the model's, which tell a label from a second text

    @classmethod
    def of(cls, options: Data, modality: Modality, classes: Iterable[str] = ()) -> Self:
        names = (options.input_column, options.label_column, options.group_column)
        input, label, group = (None if name is None else str(name) for name in names)
        pair = None if options.pair_column is None else str(options.pair_column)
        require(not pair or isinstance(modality, Texts), "pair_column is for text models.")
        unused = {"label": not options.labels, "group": options.groups is False}
        return cls(
            modality, input, label, group, tuple(filter(unused.get, unused)), pair, tuple(classes)
        )

    @property
    def input_names(self) -> list[str]:
        return [self.input] if self.input else list(self.modality.columns)

    @property
    def takes_numbers(self) -> bool:
        """Whether columns of numbers may stand in for an input column."""
        return self.modality.numeric and not self.input

    def has_input(self, header: Iterable[Any]) -> bool:
        names = self.names_in(header := list(header))[0]
        return not set(map(canonical, header)).isdisjoint(map(canonical, names))

    def names_in(self, header: Iterable[Any]) -> tuple[list[str], str | None]:
        """What the input's column may be called in this table, and that of a pair's second text."""
        if self.pair or not isinstance(self.modality, Texts):
            return self.input_names, self.pair
        present, fitted = set(map(canonical, header)), getattr(self.modality, "form", None)
        if self.input:  # naming one of a pair's two columns asks for that one alone
            alone = fitted != "pair" and (fitted or canonical(self.input) in ("text", "text pair"))
            return self.input_names, None if alone or "text pair" not in present else "text_pair"
        if "messages" in present and (fitted == "messages" or "text" not in present):
            return ["messages"], None
        if "text" not in present and {"prompt", "response"} <= present:
            return ["prompt"], "response"
        return self.input_names, "text_pair" if "text pair" in present else None

    def is_known(self, name: Any) -> bool:
        known = (*self.input_names, self.label or "label", "label_name", self.group or "group")
        if isinstance(self.modality, Texts):
            known += () if self.input else ("messages", "prompt", "response")
            known += (self.pair or "text_pair",)
        return canonical(name) in map(canonical, known)

    def find(self, header: Iterable[Any], where: str, keywords: bool = False) -> Layout:
        """With `keywords`, the input is the other columns, as a model's keyword tensors."""
        header = list(header)
        labels = [self.label] if self.label else ["label", "labels"] if keywords else ["label"]
        items, second = self.names_in(header)
        wanted = {"item": items, "label": labels, "group": [self.group or "group"]}
        if second and not keywords:
            wanted["second"] = [second]
        if not self.label:
            wanted["label_name"] = ["label_name"]
        fields, features = {}, []
        for field, names in wanted.items():
            matches = [name for name in header if canonical(name) in map(canonical, names)]
            require(len(matches) < 2, f"{where} has the columns {matches}. Keep one of them.")
            if matches:
                fields[field] = matches[0]
        if "item" not in fields and (keywords or self.takes_numbers):
            others = (name for name in header if name not in fields.values())
            features = [name for name in others if canonical(name) not in _NO_FEATURES]
            require(len({*features}) == len(features), f"{where} repeats a column's name.")
            if isinstance(self.modality, NamedVectors) and not keywords:
                features = _in_order(features, self.modality.features, where)
        listed = ", ".join(f"{name!r:.40}" for name in header[:12]) or "none"
        require(
            "item" in fields or features,
            f"{where} has no column {' or '.join(map(repr, self.input_names))}; its columns are "
            f"{listed}. {NAME_THE_INPUT}",
        )
        for field, name in (("label", self.label), ("group", self.group), ("second", self.pair)):
            require(
                field in fields or field in self.ignored or not name,
                f"{where} has no column {name!r}; its columns are {listed}.",
            )
        unlabelled = not ({"label", "label_name"} & fields.keys() or "label" in self.ignored)
        spare = (x for x in header if x not in fields.values() and not (features and x == "y"))
        likely = (str(x) for x in spare if unlabelled and _LIKELY_LABEL.fullmatch(canonical(x)))
        chats = isinstance(self.modality, Texts) and canonical(fields.get("item")) == "messages"
        return Layout(self.modality, fields, features, next(likely, None), chats)

    def preferring_pixels(self, record: Mapping[Any, Any]) -> Self:
        """A dataset's transform may leave the image beside the tensor that it has made of it."""
        both = self.modality.reads_files and "pixel_values" in record and "image" in record
        return replace(self, input="pixel_values") if both and not self.input else self

    def like(self, layout: Layout) -> Self:
        """For the rows after a first one, which sets the order of a vector's entries."""
        names = layout.feature_names
        return replace(self, modality=NamedVectors(names)) if names else self

    def require_no_group(self, where: str) -> None:
        """For data without columns."""
        require(
            not self.group or "group" in self.ignored,
            f"{where} has no columns, so none is {self.group!r}. List the inputs in a table, or "
            "pass one id for each row with sg.Data(..., groups=[...]).",
        )


def _in_order(found: list[Any], wanted: list[str], where: str) -> list[Any]:
    """Columns are matched by name. Numbered ones keep their order, and one may hold them all."""
    by_name, exact = {canonical(name): name for name in found}, set(found)
    missing = [name for name in wanted if canonical(name) not in by_name]
    if not missing:
        return [name if name in exact else by_name[canonical(name)] for name in wanted]
    require(
        _are_numbered(found) or len(found) == 1,
        f"{where} lacks the columns {missing[:12]}, which earlier data had. Name them as it did.",
    )
    return found
