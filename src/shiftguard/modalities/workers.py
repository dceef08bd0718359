"""Decoding rows side by side."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_MOST = 16
_SLOW_SECONDS = 0.02
_IDLE_SECONDS = 60


def in_threads(decode: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """The model needs half of the cores, unless a row takes longer to decode than to judge."""
    start, first = time.thread_time(), list(map(decode, items[:1]))
    share = 1 if time.thread_time() - start > _SLOW_SECONDS else 2
    workers = min(len(items) - 1, (os.cpu_count() or 1) // share, _MOST)
    if workers < 2:
        return first + list(map(decode, items[1:]))
    with ThreadPoolExecutor(workers) as pool:
        return first + list(pool.map(decode, items[1:]))


def in_processes(decode: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """For a GPU, which threads cannot keep busy. loky's workers do not import the user's script."""
    if multiprocessing.current_process().daemon:  # as in a Pool; it may have no children
        return in_threads(decode, items)
    import loky

    workers = max(1, min(loky.cpu_count() - 1, _MOST))
    # Other settings give new workers, and the old ones would read relative paths in the old folder.
    settings = {"OMP_NUM_THREADS": "1", "PWD": str(Path.cwd())}
    pool = loky.get_reusable_executor(workers, timeout=_IDLE_SECONDS, env=settings)
    return list(pool.map(decode, items, chunksize=-(-len(items) // workers)))
