"""Measures and logs each request by its route's template. Its URL may hold anything."""

import time

import structlog
from prometheus_client import Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from structlog.contextvars import clear_contextvars

from spacebox.model.audit import Actor
from spacebox.util.context import ACTOR

log = structlog.get_logger()

_REQUESTS = Counter("spacebox_http_requests", "Requests answered.", ("method", "route", "status"))
_SECONDS = Histogram(
    "spacebox_http_request_seconds",
    "From a request's head to its reply's. What a stream then takes is left out.",
    ("method", "route"),
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
)
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "WEBSOCKET"}
_PROBES = {"/healthz", "/readyz", "/metrics"}
# A handshake that is closed before it is accepted gets a 403.
_WEBSOCKET_STATUSES = {"websocket.accept": 101, "websocket.close": 403}
_CLIENT_CLOSED_REQUEST = 499
_ANONYMOUS = Actor("visitor")


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A request may inherit the context of the one before it on its connection.
        clear_contextvars()
        ACTOR.set(_ANONYMOUS)
        started_at, answered = time.monotonic(), False

        async def tracking_send(message: Message) -> None:
            nonlocal answered
            if not answered:
                answered = True
                _record(
                    scope, message.get("status") or _WEBSOCKET_STATUSES[message["type"]], started_at
                )
            await send(message)

        try:
            await self._app(scope, receive, tracking_send)
        except Exception:
            log.exception("request failed")
            raise
        finally:
            if not answered:
                _record(scope, _CLIENT_CLOSED_REQUEST, started_at)


def _record(scope: Scope, status: int, started_at: float) -> None:
    seconds, method = time.monotonic() - started_at, scope.get("method", "WEBSOCKET")
    method = method if method in _METHODS else "other"
    # A preview has none, nor has a request that was refused before it was routed.
    route = getattr(scope.get("route"), "path", None) or "other"
    # A guest chooses the status of what is proxied to it.
    _REQUESTS.labels(method, route, f"{min(status // 100, 5)}xx").inc()
    _SECONDS.labels(method, route).observe(seconds)
    if route not in _PROBES or status >= 400:
        log.info("request", method=method, route=route, status=status, seconds=round(seconds, 4))
