"""Decoding rows side by side."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_MOST = 16
_IDLE_SECONDS = 60


def in_threads(decode: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """The model needs most of the cores when it runs on them. Pillow releases the GIL."""
    workers = min(len(items), (os.cpu_count() or 1) // 2, _MOST)
    if workers < 2:
        return list(map(decode, items))
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(decode, items))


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
