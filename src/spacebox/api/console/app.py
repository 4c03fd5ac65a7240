"""`/console` as an ASGI application. Its API is the native one, called as the session's key."""

import asyncio
import json
import uuid
from contextlib import suppress

import structlog
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from structlog.contextvars import bind_contextvars

from spacebox.api.common import errors
from spacebox.api.console import browser, routes
from spacebox.api.console.assets import Assets
from spacebox.api.console.sessions import Sessions
from spacebox.control.accounts.keys import DEFAULT_ORGANIZATION
from spacebox.control.services import Services
from spacebox.model.accounts import Caller, key_from_e2b
from spacebox.model.errors import InvalidRequestError, NotFoundError, SpaceboxError
from spacebox.util.tasks import first_completed

log = structlog.get_logger()

ROOT, API = "/console", "/console/api"
RECHECK_SECONDS = 1

_MAX_SIGN_IN_BYTES = 1024
_SIGN_IN_SECONDS = 30
_STRIPPED_HEADERS = (b"authorization", b"cookie", browser.TOKEN_HEADER.encode())
_API_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "sandbox; default-src 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def serves(path: str) -> bool:
    return path == ROOT or path.startswith(f"{ROOT}/")


class Console:
    def __init__(self, native: ASGIApp, services: Services) -> None:
        self._native = native
        self._keys = services.keys
        self._rate_limiter = services.rate_limiter
        self._sessions = Sessions(services.kv)
        self._assets = Assets()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        asset = self._assets.response(scope["path"].removeprefix(ROOT), request.headers)
        if asset and request.method in ("GET", "HEAD"):
            await asset(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_API_HEADERS)
            await send(message)

        try:
            response = await self._route(request)
        except ClientDisconnect:
            return
        except SpaceboxError as error:
            state = {"request_id": f"req_{uuid.uuid4()}"}
            bind_contextvars(**state)
            response = errors.response_for(error, {**scope, "state": state})
        await response(scope, receive, send_with_headers)

    async def _route(self, request: Request) -> ASGIApp:
        path, headers = request.scope["path"], request.headers
        if not path.startswith(f"{API}/"):
            raise NotFoundError("the console has no such file", resource="route")
        path, token = path.removeprefix(API), browser.session_token(headers)
        match request.method, path:
            case "POST", "/session":
                return await self._sign_in(request)
            case "DELETE", "/session":
                return await self._sign_out(headers, token)
        key = await self._sessions.key(token, browser.cookies(headers, token))
        if (request.method, path) == ("GET", "/session"):
            return JSONResponse(_describe(await self._keys.identify(key)))
        if not routes.is_offered(request.method, path):
            raise NotFoundError("the console does not offer this route", resource="route")
        return self._forward_with_key(path, token, key)

    async def _sign_in(self, request: Request) -> Response:
        key = key_from_e2b(await _read_key(request))
        caller = await self._keys.identify(key)
        self._rate_limiter.count(caller.organization.id, caller.organization.limits)
        token, cookie = await self._sessions.begin(caller.organization.id, key)
        log.info("signed in to the console", key_id=caller.key_id)
        response = JSONResponse({"token": token, **_describe(caller)}, 201)
        browser.set_cookie(response, request.headers, token, cookie)
        return response

    async def _sign_out(self, headers: Headers, token: str) -> Response:
        await self._sessions.end(token)
        response = Response(status_code=204)
        browser.set_cookie(response, headers, token, None)
        return response

    def _forward_with_key(self, path: str, token: str, key: str) -> ASGIApp:
        async def forward(scope: Scope, receive: Receive, send: Send) -> None:
            cookies = browser.cookies(Headers(scope=scope), token)
            headers = [each for each in scope["headers"] if each[0] not in _STRIPPED_HEADERS]
            headers.append((b"authorization", f"Bearer {key}".encode()))

            async def receive_while_signed_in() -> Message:
                return await first_completed(
                    _awaited(receive), self._until_session_ends(token, cookies)
                )

            # In place, so that the log and the metrics see which route it came to.
            scope.update(path=path, raw_path=path.encode(), headers=headers)
            await self._native(scope, receive_while_signed_in, send)

        return forward

    async def _until_session_ends(self, token: str, cookies: list[str]) -> Message:
        """Make a sign-out or a revocation look to a stream like a disconnect."""
        with suppress(SpaceboxError):
            while True:
                await asyncio.sleep(RECHECK_SECONDS)
                await self._keys.identify(await self._sessions.key(token, cookies))
        return {"type": "http.disconnect"}


async def _awaited(receive: Receive) -> Message:
    return await receive()


async def _read_key(request: Request) -> str:
    body = b""
    with suppress(TimeoutError, ValueError, RecursionError):
        async with asyncio.timeout(_SIGN_IN_SECONDS):
            async for piece in request.stream():
                if len(body := body + piece) > _MAX_SIGN_IN_BYTES:
                    raise errors.invalid(413, "that is too long to be a key")
        match json.loads(body):
            case {"key": str(key)}:
                return key.strip()
    raise InvalidRequestError('the body must be {"key": "..."}', field="key")


def _describe(caller: Caller) -> dict[str, str | bool]:
    name = caller.organization.name
    return {"organization": name, "operator": caller.admin and name == DEFAULT_ORGANIZATION}
