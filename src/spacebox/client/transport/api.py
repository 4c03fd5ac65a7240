"""Requests to a server: where it is, what its errors mean, and when to try again."""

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

# Long enough for a server to restart. An address that has never answered is likelier a mistake.
RETRY_SECONDS = 60
_FIRST_CONTACT_SECONDS = 2
# To any call of this program: a create or a connect starts with a new `Api`.
_answered: set[str] = set()
_WAIT = {"prefer": "wait=30"}
_CONNECT_SECONDS = 10
# How long a server may stay silent. It sends keep-alives on streams, and ends long polls sooner.
SILENCE_SECONDS = 90
# The same for a reply that waits for work of any size, such as removing a large tree.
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
        patience = RETRY_SECONDS if is_known else _FIRST_CONTACT_SECONDS
        # A full host is for the caller to decide about.
        hopeless = not error.retryable or isinstance(error, CapacityError)
        asked = error.retry_after or 0
        if hopeless or time.monotonic() + asked - self._since > patience:
            raise error
        await self._api.io.sleep(asked + self._pause * random.uniform(0.5, 1))
        self._pause = min(self._pause * 2, 1)


class Api:
    def __init__(self, io: Io, url: str | None, token: str | None) -> None:
        self.io = io
        self.has_answered = False
        self._url = url or os.environ.get("SPACE_API_URL")
        self._token = (token or os.environ.get("SPACE_API_TOKEN") or "").strip()
        # Equal for all that reach the same server as the same caller.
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
        """Known once a request has been made."""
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
        """For requests that are safe to repeat."""
        return await self.retrying(lambda: self.call_once(method, path, **options))

    async def call_once(self, method: str, path: str, **options: Any) -> Any:
        async with self.open(method, path, **options) as chunks:
            body = b"".join([chunk async for chunk in chunks])
        try:
            return json.loads(body) if body or method != "DELETE" else None
        except ValueError:
            raise SpaceboxError(f"{self._url} does not answer as a spacebox server") from None

    async def list_all(self, path: str, method: str = "GET", /, **query: Any) -> list[Any]:
        """Every page of a collection."""
        items, cursor = [], None
        while True:
            page = await self.call(method, path, query={**query, "limit": 1000, "cursor": cursor})
            items += page["data"]
            if not (cursor := page["next_cursor"]):
                return items

    async def operate(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Any:
        """Ask for a lifecycle operation, and wait for its end. Returns the last reply."""
        headers = idempotency_header() | (headers or {}) | _WAIT
        while True:  # The same key leads to the same operation.
            accepted = await self.call(method, path, body=body, headers=headers)
            if "operation" in accepted:
                return accepted

    async def wait_for_operation(self, operation_id: str) -> Any:
        """An operation, once it has ended."""
        while True:
            operation = await self.call("GET", f"/operations/{operation_id}", headers=_WAIT)
            if operation["completed_at"]:
                return operation

    @asynccontextmanager
    async def open(
        self, method: str, path: str, *, content: Content = None, **options: Any
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yields the chunks of a successful reply. The server acts on it at most once."""
        backoff = Backoff(self)
        async with AsyncExitStack() as stack:
            while True:
                try:
                    attempt = self._attempt(method, path, content=content, **options)
                    chunks = await stack.enter_async_context(attempt)
                    break
                except RateLimitedError as error:
                    # The rate limit refuses before anything is done, so any request may go again.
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
        # Any use then wakes a sandbox that the server put to sleep by itself.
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
                    raise _refusal(response, b"".join([chunk async for chunk in chunks]))
                if on_headers:
                    on_headers(response.headers)
                yield chunks
        except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
            message = f"no answer from {base} for {silence:g} s; check the server and its log"
            raise UnavailableError(message, reason="no_answer") from error
        except httpx.TransportError as error:
            if self._home:
                self._url = None  # Its successor may be on another port.
            problem = str(error) or type(error).__name__
            raise UnavailableError(f"no answer from {base}: {problem}") from error

    def _find_local_server(self) -> None:
        assert self._home
        url = local.ensure(self._home, reconnecting=self.has_answered).url
        self._token = self._token or local.api_key(self._home)
        self._url, self.has_answered = url, True


def segment(text: str) -> str:
    """An id from our caller, as one part of a path."""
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


def _refusal(response: httpx.Response, body: bytes) -> SpaceboxError:
    try:
        error = error_from(json.loads(body))
    except (ValueError, KeyError, TypeError, AttributeError):  # A proxy's own page, as a rule.
        kind = _BY_STATUS.get(response.status_code, SpaceboxError)
        error = kind(f"the server answered {response.status_code} {response.reason_phrase}")
    error.status = response.status_code
    # A 503's is only a guess, and most of those pass within milliseconds.
    if error.status == 429 and re.fullmatch(
        "[0-9]{1,9}", text := response.headers.get("retry-after", "")
    ):
        error.retry_after = int(text)
    return error
