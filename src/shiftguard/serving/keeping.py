"""The latest flagged inputs, as a table that `check` reads."""

import io
import json
import logging
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import xxhash
from PIL import Image

from shiftguard.core.files import replacing
from shiftguard.errors import ShiftguardError, first_line, require
from shiftguard.guard.verdict import Verdict
from shiftguard.modalities.text.rows import as_json

_SAVE_SECONDS = 1.0


class _Kept(NamedTuple):
    line: str
    file: str | None
    size: int  # of both


class FlaggedFolder:
    """Keeps the latest flagged inputs for review. The oldest make room, and a repeat is left out.

    They are listed in `flagged.jsonl`, with their stream, time and p-value. Images lie beside it
    as they were sent. Only the server's user may read a folder that this creates.

    Args:
        folder: A new or empty folder, or one that was used for this before.
        rows: The most inputs that are kept.
        size: The most bytes that they take.

    Attributes:
        table: The path of `flagged.jsonl`.

    Raises:
        ShiftguardError: The folder holds other files, cannot be written, or is another server's.
    """

    def __init__(self, folder: Path, rows: int = 1000, size: int = 256 * 2**20) -> None:
        self.table, self._most_rows, self._most_bytes = Path(folder) / "flagged.jsonl", rows, size
        self._kept: dict[str, _Kept] = {}  # by the input's digest, the oldest first
        self._bytes, self._unsaved, self._due = 0, True, 0.0
        folder = self.table.parent
        self._lock = filelock.FileLock(folder / ".lock", thread_local=False)
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            require(
                self.table.exists() or not any(folder.glob("[!.]*")),
                f"{folder} holds other files. Keep the flagged inputs in a new folder.",
            )
            self._lock.acquire(blocking=False)
            self.table.touch()
            self._resume()
        except (OSError, ValueError, KeyError, TypeError) as error:
            busy = isinstance(error, filelock.Timeout)
            reason = "another server is using it" if busy else first_line(error)
            raise ShiftguardError(
                f"Cannot keep flagged inputs in {folder}: {reason}. Name another with --keep."
            ) from error

    def _resume(self) -> None:
        """A kill may have left files that the table does not list yet."""
        ours = self.table.parent.glob("[0-9a-f]" * 32 + ".*")
        files = {path.name: path.stat().st_size for path in ours}
        for line in self.table.read_text(encoding="utf-8").splitlines(keepends=True):
            record = json.loads(line)
            if (file := record.get("image")) is None or file in files:
                self._take(record["id"], _Kept(line, file, len(line) + files.pop(file, 0)))
        for name in files:
            (self.table.parent / name).unlink()

    def add(
        self, streams: Sequence[str], rows: Sequence[Any], verdict: Verdict, column: str
    ) -> None:
        """Keeps the flagged rows of a batch, but for those that could not be judged.

        Args:
            streams: The name of each row's stream.
            rows: Its texts, image files or arrays.
            verdict: Of these rows.
            column: What a table calls such inputs.
        """
        if verdict.unknown is None or verdict.p_value is None:
            return
        now = datetime.now(UTC).isoformat(timespec="seconds")
        for at in verdict.unknown.nonzero()[:, 0].tolist():
            if not verdict.error[at]:
                about = {"stream": streams[at], "time": now, "p_value": float(verdict.p_value[at])}
                try:
                    self._keep(rows[at], column, about)
                except OSError as error:  # a full disk should not stop the verdicts
                    logging.getLogger("shiftguard").error("An input was not kept. %s", error)

    def _keep(self, row: Any, column: str, about: dict[str, Any]) -> None:
        content = row if isinstance(row, bytes) else b""
        cells = {} if content else as_json(row) if isinstance(row, str) else {column: row.tolist()}
        written = "".join(map(json.dumps, cells.values()))
        key = xxhash.xxh3_128_hexdigest(content or written.encode())
        if key in self._kept:
            return
        file = f"{key}.{Image.open(io.BytesIO(content)).format}".lower() if content else None
        line = json.dumps({"id": key, **({column: file} if file else cells), **about}) + "\n"
        if len(line) + len(content) <= self._most_bytes:
            self._take(key, _Kept(line, file, len(line) + len(content)))
            if file:
                (self.table.parent / file).write_bytes(content)

    def _take(self, key: str, kept: _Kept) -> None:
        self._kept[key], self._unsaved = kept, True
        self._bytes += kept.size
        while len(self._kept) > self._most_rows or self._bytes > self._most_bytes:
            oldest = self._kept.pop(next(iter(self._kept)))
            self._bytes -= oldest.size
            if oldest.file:
                (self.table.parent / oldest.file).unlink(missing_ok=True)

    def save(self, now: bool = False) -> None:
        """Writes a changed table, every second at most. A failure is logged, and not raised.

        Args:
            now: Whether to write however recent the last save is.
        """
        started = time.monotonic()
        if not self._unsaved or not (now or started >= self._due):
            return
        try:
            with replacing(self.table) as path, path.open("w", encoding="utf-8") as file:
                file.writelines(kept.line for kept in self._kept.values())
            self._unsaved = False
        except ShiftguardError as error:
            logging.getLogger("shiftguard").error("%s", error)
        self._due = started + max(_SAVE_SECONDS, 50 * (time.monotonic() - started))

    def close(self) -> None:
        """Saves the table, and frees the folder for another server."""
        self.save(now=True)
        self._lock.release()
