"""The routes, and who may use them."""

import secrets
from importlib.metadata import version
from typing import Annotated, Any

import pydantic
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from shiftguard.errors import ShiftguardError
from shiftguard.guard.guard import Guard
from shiftguard.serving.keeping import FlaggedFolder
from shiftguard.serving.listening import is_loopback
from shiftguard.serving.requests import Limits
from shiftguard.serving.service import Service
from shiftguard.serving.state import StateFolder
from shiftguard.serving.watching import GuardFolder


class RowVerdict(pydantic.BaseModel):
    """Fields that do not apply to this guard are left out."""

    label: int | None = None
    label_name: str | None = None
    confidence: float | None = None
    logits: list[float | None] | None = None
    score: float | None = pydantic.Field(None, description="Higher is more unknown.")
    p_value: float | None = None
    unknown: bool | None = None
    calibrated: bool | None = pydantic.Field(None, description="False where the promise is void.")
    explanation: list[dict[str, Any]] | None = None
    heatmap: list[list[float | None]] | None = pydantic.Field(None, description="On request.")
    error: str | None = pydantic.Field(description="Why the row could not be judged.")


class Verdicts(pydantic.BaseModel):
    verdicts: list[RowVerdict]
    drift: dict[str, Any] | None


_REFUSALS: dict[int | str, dict[str, Any]] = {
    408: {"description": "The body came too slowly."},
    413: {"description": "Too many bytes, rows, pixels or characters."},
    415: {"description": "Another Content-Type is needed."},
    429: {"description": "There are too many streams."},
    503: {"description": "The queue is full."},
}
_StreamName = Annotated[
    str,
    Query(
        pattern=r"^[A-Za-z0-9_.:@-]{0,64}$",
        description="A camera or a client, which has a drift monitor and an adapter of its own.",
    ),
]


def create_app(
    guard: Guard,
    *,
    token: str | None = None,
    limits: Limits | None = None,
    state: StateFolder | None = None,
    keep: FlaggedFolder | None = None,
    watch: GuardFolder | None = None,
) -> FastAPI:
    """Builds the ASGI app that answers `POST /check` with a guard's verdicts.

    Run it with one worker: it holds each stream's adapter and drift monitor.

    Args:
        guard: A fitted guard. The app runs it in a thread of its own.
        token: What clients must send as `Authorization: Bearer TOKEN`. Without one, the app answers
            only requests that are addressed to loopback.
        limits: What it refuses; by default, `Limits()`.
        state: Where the streams are kept across restarts. Without it, nothing is saved.
        keep: Where flagged inputs are kept for review. Without it, no input is written anywhere.
        watch: The folder that `guard` was loaded from. A guard that is saved there takes over.

    Returns:
        The app.

    Raises:
        ShiftguardError: The guard is not fitted, or takes no input that a request can hold.
    """
    guard.require_fitted()
    service = Service(guard, limits or Limits(), state, keep, watch)
    app = FastAPI(title="shiftguard", version=version("shiftguard"), lifespan=service.lifespan)
    app.state.limits = service.limits
    guarded = APIRouter(dependencies=[Depends(_token_check(token) if token else _require_local)])
    body = service.reader.openapi()

    @guarded.post("/check", response_model=Verdicts, responses=_REFUSALS, openapi_extra=body)
    async def check(
        request: Request, logits: bool = False, heatmap: bool = False, stream: _StreamName = ""
    ) -> Response:
        """One verdict for each input, in order."""
        status = 500
        try:
            with service.metrics.seconds.time():
                verdicts = await service.verdicts(request, stream, logits, heatmap)
            status = 200
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        except ShiftguardError as error:
            raise HTTPException(status := 422, str(error)) from None
        finally:
            service.metrics.requests.labels(status).inc()
        return JSONResponse({"verdicts": verdicts, "drift": service.statuses.get(stream)})

    @guarded.get("/drift")
    async def drift(stream: _StreamName = "") -> dict[str, Any] | None:
        """The drift monitor's status, or null if the guard has none."""
        service.require_stream(stream)
        return service.statuses.get(stream)

    @guarded.get("/streams")
    async def streams() -> dict[str, dict[str, Any] | None]:
        """Each named stream, with its drift monitor's status."""
        return {name: status for name, status in service.statuses.items() if name}

    @guarded.delete("/stream", status_code=204)
    def reset(stream: _StreamName = "") -> None:
        """Forgets a stream: the drift alarm, what the adapter has learnt, and its name."""
        service.reset(stream)

    @guarded.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Needs no token."""
        if not service.batcher.is_alive():
            raise HTTPException(503, "The model's thread has stopped. Restart the server.")
        return {"status": "ok"}

    app.include_router(guarded)
    return app


_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def _token_check(token: str) -> Any:
    async def require_token(given: _Bearer) -> None:
        if given is None or not secrets.compare_digest(given.credentials.encode(), token.encode()):
            detail = "Send the server's token: Authorization: Bearer TOKEN."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    return require_token


async def _require_local(request: Request) -> None:
    """A web page can point a name of its own at 127.0.0.1; its requests then carry that name."""
    host = request.headers.get("host", "").lower()
    if not is_loopback(host[1:].partition("]")[0] if host[:1] == "[" else host.partition(":")[0]):
        raise HTTPException(
            403, "Without a token, only localhost is served. Start it with SHIFTGUARD_TOKEN set."
        )
