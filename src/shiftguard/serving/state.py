"""What a server has learnt from its stream, kept across restarts. The guard is not rewritten."""

import logging
import time
from pathlib import Path

import filelock

from shiftguard import saving
from shiftguard.adapters import Adapter
from shiftguard.calibration.drift import DriftMonitor
from shiftguard.digests import digest
from shiftguard.errors import ShiftguardError
from shiftguard.guard import Guard
from shiftguard.parts import Part
from shiftguard.signals import plain_tensors

SAVE_SECONDS = 5.0
_SAVING_SHARE = 0.02  # of the time at most, for adapters that hold a copy of the weights


class StreamState(Part):
    """The fields of a pipeline that a stream changes."""

    adapter: Adapter | None
    drift: DriftMonitor | None
    calibrated_revision: int | None


class StateFolder:
    """Each guard has a subfolder named by its digest, so that a refitted one starts afresh.

    Make it before the guard's first call, and never save while the guard runs.
    """

    def __init__(self, folder: Path, guard: Guard) -> None:
        self._guard, self._unsaved, self._due = guard, False, 0.0
        self.path = folder / digest(guard.pipeline)[:16]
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
        if self.resumed:
            self._restore()

    def _restore(self) -> None:
        try:
            with plain_tensors():
                state = saving.read(self.path, StreamState).to(self._guard.model.device)
        except ShiftguardError as error:
            raise ShiftguardError(
                f"The stream's state is damaged. Delete {self.path} to start afresh."
            ) from error
        for name in state.fields():
            setattr(self._guard.pipeline, name, getattr(state, name))

    def changed(self) -> None:
        self._unsaved = True

    def save(self, now: bool = False) -> None:
        started = time.monotonic()
        if not self._unsaved or not (now or started >= self._due):
            return
        fields = (getattr(self._guard.pipeline, name) for name in StreamState.fields())
        try:
            saving.write(self.path, StreamState(*fields))
            self._unsaved = False
        except (ShiftguardError, OSError) as error:  # a full disk should not stop the verdicts
            logging.getLogger("shiftguard").error("The stream's state was not saved. %s", error)
        self._due = started + max(SAVE_SECONDS, (time.monotonic() - started) / _SAVING_SHARE)

    def close(self) -> None:
        self.save(now=True)
        self._lock.release()
