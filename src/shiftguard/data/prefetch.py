"""Reading ahead, so that decoding overlaps with the model."""

import queue
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """Yields `items`, while a thread makes the next one."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    wanted, stopped = threading.Semaphore(), threading.Event()

    def work() -> None:
        try:
            while wanted.acquire() and not stopped.is_set():
                ready.put((next(items), None))
        except BaseException as error:
            ready.put((None, error))

    # A daemon, unlike an executor's worker, cannot hold up exit by waiting on a live source.
    threading.Thread(target=work, daemon=True, name="shiftguard-prefetch").start()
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
        stopped.set()
        wanted.release()
