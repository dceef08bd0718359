"""Reading ahead, so that decoding overlaps with the model."""

import atexit
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
_PATIENCE_SECONDS = 20  # for the batch under way; data that hangs must not hang the program
_stops: set[Callable[[], None]] = set()


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """Yields `items`, while a thread makes the next one. The thread ends with the iteration."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    wanted, stopped = threading.Semaphore(), threading.Event()

    def work() -> None:
        try:
            while wanted.acquire() and not stopped.is_set():
                ready.put((next(items), None))
        except BaseException as error:
            ready.put((None, error))

    def stop() -> None:
        if not stopped.is_set():
            stopped.set()
            wanted.release()
            if thread is not threading.current_thread():  # any thread may collect the generator
                thread.join(_PATIENCE_SECONDS)
        _stops.discard(stop)

    # Python would wait for any other thread before it runs `_stop_all`.
    thread = threading.Thread(target=work, daemon=True, name="shiftguard-prefetch")
    thread.start()
    _stops.add(stop)
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            wanted.release()
            yield item
    finally:
        stop()


@atexit.register
def _stop_all() -> None:
    """A traceback keeps its iterations open, and a thread inside torch at exit aborts Python."""
    for stop in _stops.copy():
        stop()
