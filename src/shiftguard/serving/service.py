"""A guard behind a queue, with its metrics and its saved state."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException, Request

from shiftguard.guard.guard import Guard
from shiftguard.guard.records import as_json, json_records
from shiftguard.guard.verdict import Verdict
from shiftguard.serving.batching import Batcher
from shiftguard.serving.metrics import Metrics
from shiftguard.serving.requests import Limits, Reader
from shiftguard.serving.state import StateFolder


class Service:
    def __init__(self, guard: Guard, limits: Limits, state: StateFolder | None) -> None:
        self._guard, self._state = state.guard if state else guard, state
        self._places = asyncio.Semaphore(limits.queue)
        self._lock = threading.Lock()  # keeps a reset out of a batch or a save
        self.reader, self.metrics = Reader(guard.model, limits), Metrics()
        self.batcher = Batcher(self._judge, guard.fitted.batch_size, self._save)
        self._note_drift()

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self.batcher.start()
        try:
            yield
        finally:
            self.batcher.stop()
            if self._state:
                self._state.close()

    async def verdicts(self, request: Request, logits: bool) -> list[dict[str, Any]]:
        """A place in the queue is taken before the body is read: that bounds memory."""
        if self._places.locked():
            detail = f"{self.reader.limits.queue} requests are waiting already. Try again."
            raise HTTPException(503, detail, {"Retry-After": "1"})
        async with self._places:
            with self.metrics.queue.track_inprogress():
                if not (rows := await self.reader.rows(request)):
                    return []
                verdict, own = await asyncio.wrap_future(self.batcher.submit(rows))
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
        """Requests read this copy, since the monitor may be halfway through a batch."""
        status = self._guard.drift.status() if self._guard.drift else None
        self.metrics.show_drift(status)
        self.drift = status and {name: as_json(value) for name, value in status.items()}

    def _save(self, now: bool = False) -> None:
        if self._state:
            with self._lock:
                self._state.save(now)
