"""Keeping torch's threads asleep while another runtime needs the cores.

After a parallel operator they spin for milliseconds. OpenMP's limit belongs to the calling thread,
so no other thread notices it.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

_local = threading.local()


@cache
def _openmp() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def one_thread(wanted: bool) -> Iterator[None]:
    """Until the block ends, or `all_threads` is called in it."""
    if not wanted or getattr(_local, "limit", None) or torch.get_num_threads() == 1:
        yield
        return
    _local.limit = _openmp().limit(limits=1)
    try:
        yield
    finally:
        all_threads()


def all_threads() -> None:
    """For work that is worth waking them."""
    if not torch.compiler.is_compiling() and (limit := vars(_local).pop("limit", None)):
        limit.restore_original_limits()
