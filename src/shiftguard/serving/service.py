"""A guard behind a queue, with its metrics and its saved state."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import HTTPException

from shiftguard.guard.guard import Guard
from shiftguard.guard.records import as_json, json_records
from shiftguard.guard.verdict import Verdict
from shiftguard.serving.batching import Batcher
from shiftguard.serving.metrics import Metrics
from shiftguard.serving.state import StateFolder


class Service:
    def __init__(self, guard: Guard, queue_limit: int, state: StateFolder | None) -> None:
        self._guard = state.guard if state else guard
        self._queue_limit, self._state = queue_limit, state
        self._queue = 0
        self._lock = threading.Lock()  # keeps a reset out of a batch or a save
        self._batcher = Batcher(self._judge, guard.fitted.batch_size, self._save)
        self.metrics = Metrics(lambda: self._queue)
        self.drift: dict[str, Any] | None = None  # as of the last batch
        self._note_drift()

    @property
    def alive(self) -> bool:
        return self._batcher.thread.is_alive()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._batcher.thread.start()
        try:
            yield
        finally:
            self._batcher.stop()
            if self._state:
                self._state.close()

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """A place in the queue, taken before the body is read: that bounds memory."""
        if self._queue >= self._queue_limit:
            detail = f"{self._queue_limit} requests are waiting already. Try again."
            raise HTTPException(503, detail, {"Retry-After": "1"})
        self._queue += 1
        try:
            yield
        finally:
            self._queue -= 1

    async def verdicts(self, rows: list[Any], logits: bool) -> list[dict[str, Any]]:
        if not rows:
            return []
        verdict, own = await asyncio.wrap_future(self._batcher.submit(rows))
        columns = verdict.columns(logits).items()
        return json_records({k: v[own] for k, v in columns if k not in ("source", "text")})

    def reset(self) -> None:
        with self._lock:
            self._guard.reset()
            self._changed()
        self._save(now=True)

    def _judge(self, rows: list[Any]) -> Verdict:
        with self._lock:
            verdict = self._guard(rows)
            self._changed()
        self.metrics.count(verdict)
        return verdict

    def _changed(self) -> None:
        self._note_drift()
        if self._state:
            self._state.changed()

    def _note_drift(self) -> None:
        monitor = self._guard.drift
        status = None if monitor is None else monitor.status()
        self.metrics.show_drift(status)
        self.drift = status and {name: as_json(value) for name, value in status.items()}

    def _save(self, now: bool = False) -> None:
        if self._state:
            with self._lock:
                self._state.save(now)
