"""Rows that are kept on disk for a second pass, so that the user's data is read once."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator

from shiftguard.data.batch import Row, Source


class Spool:
    """Keeps rows undecoded, in a file that only this process can open."""

    def __init__(self, name: str) -> None:
        self._name, self._rows = name, 0
        self._file = tempfile.SpooledTemporaryFile(2**26)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._rows

    def extend(self, rows: Iterable[Row]) -> None:
        for row in rows:
            pickle.dump(row, self._file)
            self._rows += 1

    def source(self) -> Source:
        def rows() -> Iterator[Row]:
            self._file.seek(0)
            return (pickle.load(self._file) for _ in range(self._rows))

        return Source.of_rows(self._name, self._rows, rows)
