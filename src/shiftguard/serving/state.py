"""What a server has learnt from its stream, kept across restarts. The guard is not rewritten."""

import logging
import time
from pathlib import Path

import filelock

from shiftguard.core import plain_tensors
from shiftguard.errors import ShiftguardError
from shiftguard.guard import saving
from shiftguard.guard.guard import Guard
from shiftguard.guard.stream import Stream

SAVE_SECONDS = 5.0
_SAVING_SHARE = 0.02  # of the time at most, for adapters that hold a copy of the weights


class StateFolder:
    """Keeps a served stream, the adapter's and the drift monitor's state, across restarts.

    Each guard has a subfolder named by its digest, so that a refitted one starts afresh.

    Args:
        folder: Holds the subfolders. It is created if need be.
        guard: A fitted guard, before its first call.

    Attributes:
        path: This guard's subfolder.
        resumed: Whether it held a stream.
        guard: Goes on with that stream. It must not run during a `save`.

    Raises:
        ShiftguardError: The folder cannot be written, another server is using it, or the state in
            it is damaged.
    """

    def __init__(self, folder: Path, guard: Guard) -> None:
        self._unsaved, self._due = False, 0.0
        self.path = folder / guard.stream_name
        self._lock = filelock.FileLock(self.path.with_suffix(".lock"), thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except OSError as error:
            busy = isinstance(error, filelock.Timeout)
            reason = "another server is using it" if busy else error.strerror
            raise ShiftguardError(
                f"Cannot keep the stream's state in {folder}: {reason}. Name another with --state."
            ) from error
        self.resumed = (self.path / saving.MANIFEST).exists()
        self.guard = guard.with_stream(self._saved(guard)) if self.resumed else guard

    def _saved(self, guard: Guard) -> Stream:
        try:
            with plain_tensors():
                return saving.read(self.path, Stream).to(guard.model.device)
        except ShiftguardError as error:
            raise ShiftguardError(
                f"The stream's state is damaged. Delete {self.path} to start afresh."
            ) from error

    def changed(self) -> None:
        """Notes that the stream has moved on since it was saved."""
        self._unsaved = True

    def save(self, now: bool = False) -> None:
        """Writes a changed stream, every 5 seconds at most. A failure is logged, and not raised.

        Args:
            now: Whether to write however recent the last save is.
        """
        started = time.monotonic()
        if not self._unsaved or not (now or started >= self._due):
            return
        try:
            saving.write(self.path, self.guard.state)
            self._unsaved = False
        except (ShiftguardError, OSError) as error:  # a full disk should not stop the verdicts
            logging.getLogger("shiftguard").error("The stream's state was not saved. %s", error)
        self._due = started + max(SAVE_SECONDS, (time.monotonic() - started) / _SAVING_SHARE)

    def close(self) -> None:
        """Saves the stream, and frees the folder for another server."""
        self.save(now=True)
        self._lock.release()
