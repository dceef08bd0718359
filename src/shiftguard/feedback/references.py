"""Where normal rows came from. A guard keeps that, and reads them again only for a page."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from torch import Tensor

from shiftguard.data import Data, Source, open_data
from shiftguard.errors import ShiftguardError
from shiftguard.modalities import Modality
from shiftguard.parts import HostPart


def name_of(source: str, item: Any) -> str:
    return str(item) if isinstance(item, Path) and source.isdigit() else source


def mark_of(item: Any) -> int:
    """Shows whether a line of a table still holds the same input."""
    item = item.name if isinstance(item, Path) else item
    item = item.encode(errors="replace") if isinstance(item, str) else item
    return xxhash.xxh32_intdigest(item) if isinstance(item, bytes) else 0


class References(HostPart, tag="references"):
    packed: bytes  # a JSON list of paths, lines of tables, or positions
    marks: Tensor
    folder: str  # that the paths start from
    tables: dict[str, dict[str, Any]]  # the options with which each was read

    @classmethod
    def of(cls, names: Sequence[str], marks: Sequence[int], sources: Iterable[Source]) -> Self:
        tables = {x.name: x.options for x in sources if x.options is not None}
        return cls(json.dumps(names).encode(), torch.tensor(marks), str(Path.cwd()), tables)

    def names(self) -> list[str]:
        names: list[str] = json.loads(self.packed)
        return names

    def read(self, rows: Iterable[int], modality: Modality) -> dict[int, Any]:
        """The inputs of those rows that are still where they were."""
        names, found = self.names(), {}
        lines: dict[str, dict[str, int]] = {}
        for row in rows:
            table, _, line = names[row].rpartition(":")
            if table in self.tables:
                lines.setdefault(table, {})[line] = row
            elif modality.reads_files and not names[row].isdigit():
                found[row] = self._path(names[row])
        for table, wanted in lines.items():
            with suppress(ShiftguardError):
                source = open_data(Data(self._path(table), **self.tables[table]), modality)
                for item, name, *_ in source.rows():
                    at = wanted.get(name.rpartition(":")[2])
                    if at is not None and mark_of(item) == self.marks[at]:
                        found[at] = item
        return found

    def _path(self, name: str) -> Path:
        """The data may have moved along with the guard."""
        path = Path(self.folder, name)
        return path if os.path.exists(path) else Path(name)  # noqa: PTH110 (it never raises)
