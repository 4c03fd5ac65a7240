"""Ends open requests whose API key or session was revoked, or whose port was closed.

Another replica can take access away, and so can a command that opens the database itself. Neither
is sure to tell this process, so all that open requests depend on is polled, in one transaction.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from spacebox.model.errors import SessionEndedError, SpaceboxError, UnauthorizedError
from spacebox.model.records import Exposure, Session
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import accounts, exposures, sessions

_POLL_SECONDS = 0.5
# Lets a stream say why it ends, and a short request finish, such as a key's revoking itself.
_GRACE_SECONDS = 0.25


class KeyRevokedError(UnauthorizedError):
    def __init__(self) -> None:
        super().__init__("the API key was revoked; use another", reason="key_revoked")


@dataclass(frozen=True)
class _SessionId:
    sandbox_id: str
    id: str


# A string is a key's id.
_Grant = str | _SessionId | Exposure


@dataclass(eq=False)
class _Request:
    deadline: asyncio.Timeout
    # Each with the event, if any, that asks its stream to end by itself.
    grants: dict[_Grant, asyncio.Event | None] = field(default_factory=dict)
    error: SpaceboxError | None = None


_REQUEST: ContextVar[_Request | None] = ContextVar("request", default=None)


def depend_on_keys(key_ids: Iterable[str]) -> None:
    """End the current request as soon as any of these is revoked."""
    for key_id in key_ids:
        _depend_on(key_id, None)


def depend_on_session(session: Session, revoked: asyncio.Event) -> None:
    _depend_on(_SessionId(session.sandbox_id, session.id), revoked)


def depend_on_port(exposure: Exposure, cut: asyncio.Event) -> None:
    """End the current request as soon as the port is closed, or is no longer public."""
    _depend_on(exposure, cut)


def shield_from_revocation() -> None:
    """Let this request finish, so it can't stop between storing a change and enforcing it."""
    if (request := _REQUEST.get()) and not request.deadline.expired():
        request.grants.clear()
        request.deadline.reschedule(None)


def _depend_on(grant: _Grant, ended: asyncio.Event | None) -> None:
    if request := _REQUEST.get():
        request.grants[grant] = ended


class Revocations:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._open: set[_Request] = set()
        self._any_open = asyncio.Event()

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """Wraps a request. If it loses its access, it is cancelled and this raises why."""
        request = _Request(asyncio.timeout(None))
        outer = _REQUEST.set(request)
        try:
            async with request.deadline:
                self._open.add(request)
                self._any_open.set()
                yield
        except TimeoutError:
            if request.error and request.deadline.expired():
                raise request.error from None
            raise
        finally:
            self._open.discard(request)
            _REQUEST.reset(outer)

    async def run(self) -> None:
        while await self._any_open.wait():
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(SpaceboxError):  # Streams outlast an outage of the database.
                await self._end_revoked()
            if not self._open:
                self._any_open.clear()

    async def _end_revoked(self) -> None:
        if not (grants := {each for request in self._open for each in request.grants}):
            return
        revoked = await self._database.read(_revoked_among, grants)
        for request in list(self._open):
            for grant in revoked.intersection(request.grants):
                request.error = KeyRevokedError() if isinstance(grant, str) else SessionEndedError()
                if ended := request.grants[grant]:
                    ended.set()
            if request.error:
                self._open.remove(request)
                request.deadline.reschedule(asyncio.get_running_loop().time() + _GRACE_SECONDS)


def _revoked_among(tx: Transaction, grants: set[_Grant]) -> set[_Grant]:
    revoked: set[_Grant] = set()
    if key_ids := [each for each in grants if isinstance(each, str)]:
        revoked.update(accounts.revoked_among(tx, key_ids))
    if session_ids := {each.id for each in grants if isinstance(each, _SessionId)}:
        revoked.update(_SessionId(*row) for row in sessions.revoked_among(tx, session_ids))
    if ports := [each for each in grants if isinstance(each, Exposure)]:
        found = exposures.get_many(tx, {(each.sandbox_id, each.port) for each in ports})
        revoked.update(
            each for each in ports if _is_narrowed(each, found.get((each.sandbox_id, each.port)))
        )
    return revoked


def _is_narrowed(before: Exposure, now: Exposure | None) -> bool:
    if now is None:
        return False
    # A port that is open by default has no row, and so no nonce to compare.
    reopened = bool(before.created_at) and now.nonce != before.nonce
    return not now.open or reopened or (before.public and not now.public)
