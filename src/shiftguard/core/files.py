"""Writing files so that a crash or a full disk never destroys what was there."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

from shiftguard.errors import ShiftguardError

PARTIAL_PREFIX = ".partial-"
LOCK = ".saving.lock"


def cache_folder() -> Path:
    return platformdirs.user_cache_path("shiftguard")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block succeeds."""
    partial = path.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(4)}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.touch()  # an unwritable place fails now, and not after the work
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ShiftguardError(
            f"Cannot write {path}: {error.strerror or error}. What was there is unchanged."
        ) from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lets one thread or process at a time write in `folder`, and leaves no file there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / LOCK):
            try:
                yield
            finally:
                # Safe while it is held: filelock starts again if its file is deleted under it.
                with suppress(OSError):
                    (folder / LOCK).unlink()
    except OSError as error:
        raise ShiftguardError(f"Cannot write {folder}: {error.strerror or error}.") from error
