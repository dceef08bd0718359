"""A guard and its streams behind a queue, with their metrics and their saved state."""

import asyncio
import threading
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException, Request

from shiftguard.errors import require
from shiftguard.guard.guard import Guard
from shiftguard.guard.records import as_json, json_records
from shiftguard.guard.stream import Stream
from shiftguard.guard.verdict import NO_HEATMAP, Verdict
from shiftguard.serving.batching import Batcher
from shiftguard.serving.keeping import FlaggedFolder
from shiftguard.serving.metrics import Metrics, Statuses
from shiftguard.serving.requests import Limits, Reader
from shiftguard.serving.sharing import judge_together
from shiftguard.serving.state import StateFolder
from shiftguard.serving.uploads import Uploads
from shiftguard.serving.watching import GuardFolder


class Service:
    """The unnamed stream, which is always there, has the name ""."""

    def __init__(
        self,
        guard: Guard,
        limits: Limits,
        state: StateFolder | None,
        keep: FlaggedFolder | None,
        watch: GuardFolder | None,
    ) -> None:
        require(guard.detector or not keep, "This guard has no detector, so it flags none to keep.")
        self.limits, self._state, self._keep, self._watch = limits, state, keep, watch
        self._guards = state.guards if state else {"": guard}
        self._stream_name = guard.stream_name if watch else None
        self._places, self._uploads = asyncio.Semaphore(limits.queue), Uploads(limits)
        self._lock = threading.Lock()  # keeps a reset or a new guard out of a batch or a save
        self.statuses: Statuses = {}
        self.reader, self.metrics = Reader(guard.model, limits), Metrics(lambda: self.statuses)
        self.batcher = Batcher(self._judge, guard.fitted.batch_size, self._save)
        self._serve(guard)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        stop, watcher = threading.Event(), None
        self.batcher.start()
        if self._watch:
            watcher = threading.Thread(target=self._watch.follow, args=(self._take_up, stop))
            watcher.start()
        try:
            yield
        finally:
            stop.set()
            self.batcher.stop()
            if watcher:
                watcher.join()
            for folder in self._folders():
                folder.close()

    async def verdicts(
        self, request: Request, stream: str, logits: bool, heatmap: bool
    ) -> list[dict[str, Any]]:
        """A place in the queue is taken once the body has come, so a slow client holds none."""
        self._require_place()
        with self._uploads.of(request) as body:
            if not (rows := await self.reader.rows(request, body)):
                return []
            self._require_place()
            async with self._places:
                with self.metrics.queue.track_inprogress():
                    verdict, own = await asyncio.wrap_future(self.batcher.submit(stream, rows))
        require(verdict.heatmap is not None or not heatmap, NO_HEATMAP)
        columns = verdict.columns(logits, heatmap).items()
        return json_records({k: v[own] for k, v in columns if k not in ("source", "text")})

    def require_stream(self, name: str) -> None:
        if name not in self.statuses:
            raise HTTPException(404, f"There is no stream {name!r}. GET /streams lists them.")

    def reset(self, name: str) -> None:
        with self._lock:
            self.require_stream(name)
            self._guards.pop(name) if name else self._guards[name].reset()
            self._changed([name])
        self._save(now=True)

    def _require_place(self) -> None:
        if self._places.locked():
            detail = f"{self.limits.queue} requests are waiting already. Try again."
            raise HTTPException(503, detail, {"Retry-After": "1"})

    def _judge(self, names: list[str], requests: list[list[Any]]) -> Verdict:
        rows = [row for some in requests for row in some]
        with self._lock:
            guards = self._streams(set(names))
            first = guards[names[0]]
            require(len(guards) == 1 or not first.adapter, "The guard has changed. Try again.")
            together = len(guards) > 1
            verdict = (
                judge_together([guards[x] for x in names], requests) if together else first(rows)
            )
            self._guards |= guards
            self._changed(guards)
            self.metrics.count(verdict)
            if self._keep:
                streams = [name for name, some in zip(names, requests, strict=True) for _ in some]
                self._keep.add(streams, rows, verdict, first.model.modality.columns[0])
        return verdict

    def _streams(self, names: set[str]) -> dict[str, Guard]:
        """No stream makes room for a new one: it would lose its alarm, and what it has learnt."""
        if (new := names - self._guards.keys()) and len(self._guards) - 1 + len(
            new
        ) > self.limits.streams:
            raise HTTPException(
                429,
                f"There are {self.limits.streams} named streams already. End one with DELETE "
                "/stream?stream=NAME, or raise --max-streams.",
            )
        return {name: self._guards.get(name) or self._guards[""].new_stream() for name in names}

    def _take_up(self, guard: Guard) -> None:
        """All that takes time comes first, while the old guard goes on answering."""
        guard.require_fitted()
        reader, state = Reader(guard.model, self.limits), self._state
        require(
            (reader.field, reader.shape) == (self.reader.field, self.reader.shape),
            "It takes other inputs than the one that is served. Restart the server.",
        )
        if (example := guard.model.modality.example()) is not None:
            list(guard.with_stream(Stream(None, None)).judged([example]))
        same_streams = guard.stream_name == self._stream_name
        if state and not same_streams:
            state = StateFolder(state.path.parent, guard)
        with self._lock:
            if same_streams:
                self._guards |= {x: guard.with_stream(old.state) for x, old in self._guards.items()}
            else:
                if self._state:
                    self._state.close()
                self._guards, self._state = state.guards if state else {"": guard}, state
            if (
                guard.model.example is not None
            ):  # or an idle stream would hold on to the old weights
                for served in self._guards.values():
                    served.state.bind(guard.model, guard.model.example)
            self.reader, self._stream_name = reader, guard.stream_name
            self._serve(guard)
            self.metrics.reloads.inc()

    def _serve(self, guard: Guard) -> None:
        self.batcher.batch_size = guard.fitted.batch_size
        self.batcher.mixes_streams = guard.adapter is None
        self.metrics.serve(guard)
        self._note_drift(self._guards)

    def _changed(self, names: Collection[str]) -> None:
        self._note_drift(names)
        if self._state:
            for name in names:
                self._state.changed(name)

    def _note_drift(self, names: Iterable[str]) -> None:
        """Requests read this copy, since a monitor may be halfway through a batch."""
        statuses = {name: self.statuses.get(name) for name in self._guards}
        for name in statuses.keys() & names:
            drift = self._guards[name].drift
            statuses[name] = {k: as_json(x) for k, x in drift.status().items()} if drift else None
        self.statuses = statuses

    def _folders(self) -> list[StateFolder | FlaggedFolder]:
        return [folder for folder in (self._state, self._keep) if folder]

    def _save(self, now: bool = False) -> None:
        with self._lock:
            for folder in self._folders():
                folder.save(now)
