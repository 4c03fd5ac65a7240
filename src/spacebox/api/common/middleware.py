"""What every request passes through before its route: an id, authentication and limits."""

import asyncio
import math
import re
import uuid
from contextlib import suppress

import structlog
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from structlog.contextvars import bind_contextvars

from spacebox.api.common import errors, metrics
from spacebox.api.common.long_ids import use_plain_ids
from spacebox.control.accounts.revocations import KeyRevokedError
from spacebox.control.sandboxes.access import PREFERS_WAKE
from spacebox.control.services import Services
from spacebox.model.audit import Actor, ActorKind
from spacebox.model.errors import (
    SessionEndedError,
    SpaceboxError,
    UnauthorizedError,
    UnavailableError,
)
from spacebox.model.ids import without_suffixes
from spacebox.model.sandbox.spec import MIB
from spacebox.util.context import ACTOR, MAY_USE_ALL_SPARE_SPACE

log = structlog.get_logger()

MAX_BODY_BYTES = 2 * MIB
# Room for 16 MiB in base64, or for the largest command with every byte escaped.
MAX_WRITE_BODY_BYTES = 24 * MIB
BODY_IDLE_SECONDS = 300
_POLICY_VIOLATION = 1008

_PUBLIC_PATHS = {"/healthz", "/readyz", "/openapi.json", "/openapi-m1.json", "/llms.txt"}
_WAKE = re.compile(r"(?:^|,)\s*wake\s*(?:$|[,;])", re.IGNORECASE)
_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
_SANDBOX_ID = re.compile(r"sbx_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_UNLIMITED_BODY_ROUTES = re.compile(
    r"PUT (/v1/(sandboxes|volumes)/[^/]+/files|/v1/datasets/[^/]+|/admin/api/v1/blobs/.*)"
    r"|\S+ /v1/sessions/[^/]+/proxy.*"
)
_LARGE_BODY_ROUTES = re.compile(
    r"POST /v1/sandboxes(/[^/]+/(files:write(_batch)?|code/executions))?"
    r"|POST /v1/sandboxes/[^/]+/(commands|processes|(process|terminal)-sessions)"
    r"|POST /admin/api/v1/templates/[^/]+/builds"
)
# The rate limit spares these. A sandbox whose hold is refused for long is deleted, and a leaked
# key that uses up the limit must not be able to keep itself from being revoked.
_HOLD_ROUTE = re.compile(r"GET /v1/sandboxes/[^/]+/hold")
_REVOKE_ROUTES = re.compile(r"GET /admin/api/v1/keys|DELETE /admin/api/v1/keys/[^/]+")
# Any reply may hold a guest's bytes, and none may run as a page on the API's origin.
_SECURITY_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"sandbox"),
]


def bearer(headers: Headers) -> str | None:
    scheme, _, credential = headers.get("authorization", "").partition(" ")
    return credential.strip() if scheme.lower() == "bearer" else None


def set_actor(kind: ActorKind, key_id: str | None = None) -> None:
    """The audit trail puts the rest of this request down to them."""
    ACTOR.set(Actor(kind, key_id, ACTOR.get().request_id))


def _bind_request_context(scope: Scope, request_id: str, sandbox_header: str) -> None:
    ACTOR.set(Actor("visitor", None, request_id))
    PREFERS_WAKE.set(any(map(_WAKE.search, Headers(scope=scope).getlist("prefer"))))
    path, header = without_suffixes(scope["path"]), without_suffixes(sandbox_header)
    sandbox_id = _SANDBOX_ID.search(path) or _SANDBOX_ID.fullmatch(header)
    bind_contextvars(request_id=request_id, sandbox_id=sandbox_id and sandbox_id[0])


class RequestMiddleware:
    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._serve_socket(scope, receive, send)
            return
        if scope["path"].startswith("/api/v1/"):
            scope["path"] = scope["path"].removeprefix("/api")
        headers = Headers(scope=scope)
        offered = headers.get("x-request-id") or headers.get("x-correlation-id") or ""
        request_id = offered if _REQUEST_ID.fullmatch(offered) else f"req_{uuid.uuid4()}"
        scope["state"] = {"request_id": request_id}
        _bind_request_context(scope, request_id, headers.get("e2b-sandbox-id", ""))
        MAY_USE_ALL_SPARE_SPACE.set(scope["method"] == "DELETE")
        started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                added = [(b"x-request-id", request_id.encode()), *_SECURITY_HEADERS]
                message["headers"] = [*message["headers"], *added]
            await send(message)

        try:
            async with self._services.revocations.enforced():
                await self.authenticate(scope, headers)
                use_plain_ids(scope, self._services.long_ids)
                await self._app(
                    scope, _limit_body(self.body_limit(scope), headers, receive), send_with_headers
                )
            return
        except ClientDisconnect:
            return
        except asyncio.CancelledError:
            error: SpaceboxError = UnavailableError("the server is shutting down")
        except Exception as cause:
            if (known := errors.translate(cause)) is None:
                log.exception("request failed")
            error = known or SpaceboxError("the server failed; its log says why, by request id")
        if not started:  # Otherwise the connection is cut, which no client takes for success.
            await self.error_response(error, scope)(scope, receive, send_with_headers)

    async def _serve_socket(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Each WebSocket route authenticates by a session token."""
        _bind_request_context(scope, f"req_{uuid.uuid4()}", "")
        try:
            async with self._services.revocations.enforced():
                await self._app(scope, receive, send)
        except (KeyRevokedError, SessionEndedError) as error:
            close = {"type": "websocket.close", "code": _POLICY_VIOLATION, "reason": error.message}
            with suppress(OSError, RuntimeError):  # It is closed already.
                await send(close)

    async def authenticate(self, scope: Scope, headers: Headers) -> None:
        """Every route needs an API key unless it is listed here."""
        if scope["path"] in _PUBLIC_PATHS or scope["path"].startswith(errors.DATA_PLANE):
            return
        key = bearer(headers)
        if scope["path"] == metrics.PATH and metrics.is_scraper(self._services.settings, key):
            scope["state"]["scraper"] = True  # With no need of the database, which may be down.
            return
        if not key:
            raise UnauthorizedError("send an API key as Authorization: Bearer <key>")
        await self.authenticate_key(scope, key)

    async def authenticate_key(self, scope: Scope, key: str) -> None:
        caller = await self._services.keys.identify(key)
        organization, route = caller.organization, f"{scope['method']} {scope['path']}"
        scope["state"] |= {"caller": caller, "organization_id": organization.id}
        set_actor("key", caller.key_id)
        bind_contextvars(organization_id=organization.id, key_id=caller.key_id)
        if not (_HOLD_ROUTE.fullmatch(route) or (caller.admin and _REVOKE_ROUTES.fullmatch(route))):
            self._services.rate_limiter.count(organization.id, organization.limits)

    def body_limit(self, scope: Scope) -> float:
        route = f"{scope['method']} {scope['path']}"
        if _UNLIMITED_BODY_ROUTES.fullmatch(route):
            return math.inf
        return MAX_WRITE_BODY_BYTES if _LARGE_BODY_ROUTES.fullmatch(route) else MAX_BODY_BYTES

    def error_response(self, error: SpaceboxError, scope: Scope) -> Response:
        return errors.response_for(error, scope)


def _limit_body(limit: float, headers: Headers, receive: Receive) -> Receive:
    received, complete = 0, False

    def check(size: int) -> None:
        if size > limit:
            raise errors.invalid(413, f"the body is larger than {limit // MIB} MiB")

    async def receive_within_limit() -> Message:
        nonlocal received, complete
        if complete:
            return await receive()
        try:
            async with asyncio.timeout(BODY_IDLE_SECONDS):
                message = await receive()
        except TimeoutError:
            raise errors.invalid(
                408, f"no more of the body came in {BODY_IDLE_SECONDS} s"
            ) from None
        received += len(message.get("body", b""))
        complete = not message.get("more_body")
        check(received)
        return message

    check(int(headers.get("content-length", 0)))
    return receive_within_limit
