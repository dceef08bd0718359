"""Work that a program's end does not cut off inside a library, which would abort Python."""

import atexit
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 60
_going_on = threading.Lock()  # the end takes it for good


class Background(threading.Thread):
    """Start it as a daemon. The program's end waits for it, unless it is `waiting` itself."""

    is_waiting = False


@contextmanager
def waiting() -> Iterator[None]:
    """For a long wait in Python's own code, where a thread can be cut off."""
    thread = threading.current_thread()
    if not isinstance(thread, Background):
        yield
        return
    thread.is_waiting = True
    try:
        yield
    finally:
        with _going_on:
            thread.is_waiting = False


@atexit.register
def _finish() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    _going_on.acquire(timeout=1)
    for thread in (x for x in threading.enumerate() if isinstance(x, Background)):
        while thread.is_alive() and not thread.is_waiting and time.monotonic() < deadline:
            thread.join(0.01)
