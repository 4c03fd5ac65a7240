"""Makes requests to a server: finds it, turns its errors into exceptions, and retries."""

import json
import os
import random
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import quote

import httpx

from spacebox.client.transport import local
from spacebox.client.transport.io import LOOPBACK, Content, Io
from spacebox.config.paths import Paths
from spacebox.model.errors import (
    CapacityError,
    InvalidRequestError,
    RateLimitedError,
    SpaceboxError,
    UnauthorizedError,
    UnavailableError,
    error_for,
)

T = TypeVar("T")

# Long enough for a server to restart. An address that never answered is probably wrong.
RETRY_SECONDS = 60
_FIRST_CONTACT_SECONDS = 2
# The servers that have answered this process. It is global because each create has its own `Api`.
_answered: set[str] = set()
_WAIT = {"prefer": "wait=30"}
_WAIT_FOR_PROGRESS = {"prefer": "wait=1"}
_CONNECT_SECONDS = 10
# How long a server may stay silent. It sends keep-alives on streams, and ends long polls sooner.
SILENCE_SECONDS = 90
# The limit for a reply that waits on work of any size, such as removing a large tree.
SLOW_SILENCE_SECONDS = 900
_BY_STATUS: dict[int, type[SpaceboxError]] = {
    429: RateLimitedError,
    **dict.fromkeys((502, 503, 504), UnavailableError),
}


def idempotency_header() -> dict[str, str]:
    return {"idempotency-key": str(uuid.uuid4())}


class Backoff:
    """Pauses between attempts, and gives up after RETRY_SECONDS without progress."""

    def __init__(self, api: "Api") -> None:
        self._api = api
        self.reset()

    def reset(self) -> None:
        self._since: float | None = None
        self._pause = 0.05

    async def after(self, error: SpaceboxError) -> None:
        self._since = self._since or time.monotonic()
        is_known = self._api.has_answered or self._api.base in _answered
        limit = RETRY_SECONDS if is_known else _FIRST_CONTACT_SECONDS
        # The caller decides whether to wait for capacity.
        is_final = not error.retryable or isinstance(error, CapacityError)
        retry_after = error.retry_after or 0
        if is_final or time.monotonic() + retry_after - self._since > limit:
            raise error
        await self._api.io.sleep(retry_after + self._pause * random.uniform(0.5, 1))
        self._pause = min(self._pause * 2, 1)


class Api:
    def __init__(self, io: Io, url: str | None, token: str | None) -> None:
        self.io = io
        self.has_answered = False
        self._url = url or os.environ.get("SPACE_API_URL")
        self._token = (token or os.environ.get("SPACE_API_TOKEN") or "").strip()
        # Identifies the server and the caller.
        self.identity = self._url, self._token
        self._home = None if self._url else Paths.from_environment(os.environ)
        if self._url and not self._url.lower().startswith(("http://", "https://")):
            raise InvalidRequestError("the server's URL must start with http:// or https://")
        if self._url and not self._token:
            raise UnauthorizedError("set SPACE_API_TOKEN, or pass token=, to use a remote server")
        if not (self._token.isascii() and self._token.isprintable()):
            raise UnauthorizedError("the API key holds characters that no key has")

    @property
    def base(self) -> str:
        """The server's URL. For a local server it is known only after the first request."""
        return str(self._url).rstrip("/").removesuffix("/v1")

    @property
    def is_local(self) -> bool:
        return httpx.URL(self.base).host in LOOPBACK

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        backoff = Backoff(self)
        while True:
            try:
                return await attempt()
            except SpaceboxError as error:
                await backoff.after(error)

    async def call(self, method: str, path: str, **options: Any) -> Any:
        """Make a request that is safe to repeat, with retries, and return its JSON."""
        return await self.retrying(lambda: self.call_once(method, path, **options))

    async def call_once(self, method: str, path: str, **options: Any) -> Any:
        async with self.open(method, path, **options) as chunks:
            body = b"".join([chunk async for chunk in chunks])
        try:
            return json.loads(body) if body or method != "DELETE" else None
        except ValueError:
            raise SpaceboxError(f"{self._url} does not answer as a spacebox server") from None

    async def list_all(self, path: str, method: str = "GET", /, **query: Any) -> list[Any]:
        """Return the items of every page of a collection."""
        items, cursor = [], None
        while True:
            page = await self.call(method, path, query={**query, "limit": 1000, "cursor": cursor})
            items += page["data"]
            if not (cursor := page["next_cursor"]):
                return items

    async def operate(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: dict[str, str] | None = None,
        on_progress: Callable[[str], Awaitable[None]] | None = None,
    ) -> Any:
        """Request a lifecycle operation, wait for it to end, and return the last reply."""
        wait, shown = _WAIT_FOR_PROGRESS if on_progress else _WAIT, None
        headers = idempotency_header() | (headers or {}) | wait
        while True:  # Repeating the idempotency key waits on the same operation.
            accepted = await self.call(method, path, body=body, headers=headers)
            if "operation" in accepted:
                return accepted
            if on_progress and accepted.get("progress", shown) != shown:
                await on_progress(shown := accepted["progress"])

    async def wait_for_operation(self, operation_id: str) -> Any:
        while True:
            operation = await self.call("GET", f"/operations/{operation_id}", headers=_WAIT)
            if operation["completed_at"]:
                return operation

    @asynccontextmanager
    async def open(
        self, method: str, path: str, *, content: Content = None, **options: Any
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield the chunks of a successful reply. The server acts on the request at most once."""
        backoff = Backoff(self)
        async with AsyncExitStack() as stack:
            while True:
                try:
                    attempt = self._attempt(method, path, content=content, **options)
                    chunks = await stack.enter_async_context(attempt)
                    break
                except RateLimitedError as error:
                    # A rate-limited request had no effect, so it is safe to repeat.
                    repeatable = content is None or isinstance(content, bytes)
                    if not repeatable or error.details.get("reason") != "request_rate":
                        raise
                    await backoff.after(error)
            yield chunks

    @asynccontextmanager
    async def _attempt(
        self,
        method: str,
        path: str,
        *,
        body: object = None,
        content: Content = None,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        events: bool = False,
        slow: bool = False,
        on_headers: Callable[[httpx.Headers], object] | None = None,
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        if self._url is None:
            await self.io.blocking(self._find_local_server)
        sent = {"authorization": f"Bearer {self._token}", **(headers or {})}
        # Let any request wake a sandbox that the server itself put to sleep.
        sent["prefer"] = ", ".join(filter(None, [sent.get("prefer"), "wake"]))
        if body is not None:
            content, sent["content-type"] = json.dumps(body).encode(), "application/json"
        if events:
            sent["accept"] = "text/event-stream"
        base = self.base
        try:
            params = {key: value for key, value in (query or {}).items() if value is not None}
            url = httpx.URL(
                base + (path if path.startswith("/admin/") else f"/v1{path}"), params=params
            )
        except (httpx.InvalidURL, UnicodeError) as error:
            raise InvalidRequestError(f"not a valid URL or path: {error}") from None
        silence = SLOW_SILENCE_SECONDS if slow else SILENCE_SECONDS
        timeout = httpx.Timeout(silence, connect=_CONNECT_SECONDS)
        try:
            exchange = self.io.exchange(method, url, content, headers=sent, timeout=timeout)
            async with exchange as (response, chunks):
                self.has_answered = True
                _answered.add(base)
                if not response.is_success:
                    raise _error_from_response(
                        response, b"".join([chunk async for chunk in chunks])
                    )
                if on_headers:
                    on_headers(response.headers)
                yield chunks
        except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
            message = f"no answer from {base} for {silence:g} s; check the server and its log"
            raise UnavailableError(message, reason="no_answer") from error
        except httpx.TransportError as error:
            if self._home:
                self._url = None  # A restarted local server may use another port.
            problem = str(error) or type(error).__name__
            raise UnavailableError(f"no answer from {base}: {problem}") from error

    def _find_local_server(self) -> None:
        assert self._home
        url = local.ensure(self._home, reconnecting=self.has_answered).url
        self._token = self._token or local.api_key(self._home)
        self._url, self.has_answered = url, True


def segment(text: str) -> str:
    """Quote a caller's id as one segment of a URL path."""
    return quote(text or " ", safe="").replace(".", "%2E")


def check_operation(accepted: Mapping[str, Any]) -> None:
    operation = accepted["operation"]
    if cause := operation["terminal_error"]:
        raise error_from({**cause, "code": operation["terminal_error_code"]})


def error_from(body: Mapping[str, Any]) -> SpaceboxError:
    details = {detail["key"]: detail["value"] for detail in body.get("details", [])}
    error = error_for(body["code"], body["message"], details)
    error.request_id = body.get("request_id")
    return error


def _error_from_response(response: httpx.Response, body: bytes) -> SpaceboxError:
    try:
        error = error_from(json.loads(body))
    except (ValueError, KeyError, TypeError, AttributeError):  # Usually a proxy's error page.
        kind = _BY_STATUS.get(response.status_code, SpaceboxError)
        error = kind(f"the server answered {response.status_code} {response.reason_phrase}")
    error.status = response.status_code
    # Ignore a 503's Retry-After: it is a guess, and most 503s pass within milliseconds.
    retry_after = response.headers.get("retry-after", "")
    if error.status == 429 and re.fullmatch("[0-9]{1,9}", retry_after):
        error.retry_after = int(retry_after)
    return error
