"""Sessions: stored commands, terminals, watches and port connections, and their tokens."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

import attrs

from spacebox.control.accounts import quotas
from spacebox.control.accounts.keys import hash_secret
from spacebox.control.accounts.revocations import depend_on_keys, depend_on_session
from spacebox.control.operations.notifier import Notifier
from spacebox.control.ownership import owned_sandbox
from spacebox.control.sandboxes.access import PREFERS_WAKE, Access, will_wake
from spacebox.control.sandboxes.activity import Activity
from spacebox.model.errors import (
    NotFoundError,
    RateLimitedError,
    SessionEndedError,
    SpaceboxError,
    UnauthorizedError,
)
from spacebox.model.ids import new_id
from spacebox.model.node import Node
from spacebox.model.operations import IdempotencyKey
from spacebox.model.records import SESSION_KINDS, Sandbox, Session, SessionKind
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.files import WatchTarget
from spacebox.model.sandbox.lifecycle import COMING_UP, State, not_running
from spacebox.model.sandbox.lifetime import Use
from spacebox.model.sandbox.spec import Port
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import accounts, audit, idempotency, sandboxes, sessions
from spacebox.util.context import ACTOR
from spacebox.util.tasks import first_completed
from spacebox.util.vault import Vault

T = TypeVar("T")

SESSION_SECONDS = 24 * 3600
TOKEN_SECONDS = 300
MAX_STREAMS = 512
_PREFIXES = {kind: prefix for prefix, kind in SESSION_KINDS.items()}
_ACTIONS: dict[SessionKind, str] = {
    "process": "command.run",
    "terminal": "command.terminal",
    "file_watch": "session.watch",
    "port": "session.port",
}


async def raise_when_revoked(cut: asyncio.Event) -> NoReturn:
    await cut.wait()
    raise SessionEndedError


@dataclass(frozen=True)
class Handle:
    """A session that the caller has been found to own, and its sandbox as of that moment."""

    sandbox: Sandbox
    session: Session
    revoked: asyncio.Event

    async def unless_revoked(self, job: Coroutine[Any, Any, T]) -> T:
        return await first_completed(raise_when_revoked(self.revoked), job)


@dataclass(frozen=True)
class Token:
    secret: str
    expires_at: float


@attrs.frozen(kw_only=True)
class Sessions:
    _database: Database
    _node: Node
    _vault: Vault
    _notifier: Notifier
    _activity: Activity
    _access: Access
    _streams: Counter[str] = attrs.field(init=False, factory=Counter)

    async def create(
        self,
        organization_id: str,
        sandbox_id: str,
        kind: SessionKind,
        target: Command | WatchTarget | Port,
        request_key: IdempotencyKey | None,
        also: Callable[[Transaction, Sandbox], object] | None = None,
    ) -> tuple[Handle, Token]:
        now = time.time()
        token = Token(f"dpt_{secrets.token_hex(32)}", now + TOKEN_SECONDS)
        use: Use = "command" if isinstance(target, Command) else "access"
        prefers_wake = PREFERS_WAKE.get()
        session_id, key_id, sealed_env = new_id(_PREFIXES[kind]), ACTOR.get().key_id, ""
        if isinstance(target, Command):
            sealed_env, target = self._vault.env.seal(target.env), replace(target, env={})

        def accept(tx: Transaction) -> tuple[Sandbox, Session]:
            sandbox = owned_sandbox(tx, organization_id, sandbox_id)
            if earlier := idempotency.lookup(tx, request_key):
                if (session := sessions.get(tx, sandbox_id, earlier)) is None or session.revoked:
                    raise SessionEndedError
            elif (
                sandbox.state is State.RUNNING
                or sandbox.state in COMING_UP
                or will_wake(sandbox, use, prefers_wake)
            ):
                session = Session(
                    id=session_id,
                    sandbox_id=sandbox_id,
                    target=target,
                    started=False,
                    created_at=now,
                    updated_at=now,
                    sealed_env=sealed_env,
                )
                quotas.check_record(tx, organization_id, len(str(target)) + len(sealed_env))
                sessions.insert(tx, session)
                idempotency.record(tx, request_key, session.id)
                _record(tx, sandbox, _ACTIONS[kind], session)
                if also:
                    also(tx, sandbox)
            else:
                raise not_running(sandbox_id, sandbox.state, sandbox.failure)
            sessions.add_token(tx, session, hash_secret(token.secret), token.expires_at, key_id)
            return sandbox, session

        revoked = self._subscribe(sandbox_id, session_id)
        handle = Handle(*await self._database.write_unsynced(accept), revoked)
        if handle.session.id != session_id:  # A replay, so we subscribed to the wrong id.
            handle = await self.by_id(organization_id, sandbox_id, handle.session.id)
        self._activity.note_use(sandbox_id, use)
        if not handle.session.started:
            await self._access.wake_for(handle.sandbox, use)
        return handle, token

    async def by_token(self, session_id: str, token: str) -> Handle:
        def find(tx: Transaction) -> tuple[Sandbox, list[str]]:
            found = sessions.by_token(tx, hash_secret(token))
            if found and found[0].id == session_id:
                session, key_id, expires_at = found
                sandbox = sandboxes.get(tx, session.sandbox_id)
                assert sandbox
                if key_ids := _valid_keys(tx, sandbox, key_id, expires_at):
                    return sandbox, key_ids
            if not sessions.exists(tx, session_id):
                raise NotFoundError("there is no such session", resource="session")
            raise UnauthorizedError("the session token is wrong, has expired or was revoked")

        sandbox, key_ids = await self._database.read(find)
        depend_on_keys(key_ids)
        # Only the token says which sandbox to subscribe to, so the session is read again.
        handle = await self.by_id(sandbox.organization_id, sandbox.id, session_id)
        if handle.session.revoked:
            raise SessionEndedError
        return handle

    async def by_id(
        self, organization_id: str, sandbox_id: str, session_id: str, what: str = "session"
    ) -> Handle:
        def find(tx: Transaction) -> tuple[Sandbox, Session]:
            sandbox = owned_sandbox(tx, organization_id, sandbox_id)
            if (session := sessions.get(tx, sandbox_id, session_id)) is None:
                raise NotFoundError(f"the sandbox has no such {what}", resource=what)
            return sandbox, session

        revoked = self._subscribe(sandbox_id, session_id)
        return Handle(*await self._database.read(find), revoked)

    async def page(
        self, sandbox: Sandbox, kind: SessionKind | None, before: str | None, limit: int
    ) -> list[Session]:
        prefixes = [_PREFIXES[kind]] if kind else list(SESSION_KINDS)
        return await self._database.read(sessions.page, sandbox.id, prefixes, before, limit)

    async def live_processes(self, sandbox: Sandbox) -> set[str] | None:
        """Return the guest's processes, or None if it would have to be woken."""
        if sandbox.state in (State.STOPPED, State.FAILED):
            return set()
        with suppress(SpaceboxError):
            processes = await self._node.processes(sandbox.id)
            return {each.id for each in await processes.running()}
        return None

    async def revoke(self, handle: Handle) -> Session:
        """A process runs on. A terminal is hung up, since nobody could ever use it again."""
        session = handle.session

        def store(tx: Transaction) -> None:
            sessions.revoke(tx, session)
            _record(tx, handle.sandbox, "session.revoke", session)

        await self._database.write(store)
        self._notifier.announce(_key(session.sandbox_id, session.id))
        if session.kind == "terminal":
            with suppress(SpaceboxError):
                processes = await self._node.processes(session.sandbox_id)
                await processes.hang_up(session.id)
        return replace(session, revoked=True)

    def check_attachable(self, session: Session) -> None:
        """The current request then ends with the session."""
        if session.revoked:
            raise SessionEndedError
        depend_on_session(session, self._subscribe(session.sandbox_id, session.id))
        if self._streams[session.sandbox_id] >= MAX_STREAMS:
            raise RateLimitedError(f"the sandbox already has {MAX_STREAMS} open streams")

    def record_attach(self, session: Session) -> None:
        self._database.write_soon(sessions.record_attach, session)

    @contextmanager
    def count_stream(self, sandbox_id: str) -> Iterator[None]:
        self._streams[sandbox_id] += 1
        try:
            yield
        finally:
            self._streams[sandbox_id] -= 1
            if not self._streams[sandbox_id]:
                del self._streams[sandbox_id]

    def _subscribe(self, sandbox_id: str, session_id: str) -> asyncio.Event:
        """Subscribe to revocations. Do this before reading the session, or one could be missed."""
        return self._notifier.next(_key(sandbox_id, session_id))


def _valid_keys(
    tx: Transaction, sandbox: Sandbox, key_id: str | None, expires_at: float
) -> list[str]:
    """Return the valid keys behind a token. A first-release token names none, so any will do."""
    if key_id:
        return accounts.if_all_valid(tx, [key_id])
    issued = expires_at - TOKEN_SECONDS
    return accounts.if_none_revoked_since(tx, sandbox.organization_id, issued - 1, issued)


def _record(tx: Transaction, sandbox: Sandbox, action: str, session: Session) -> None:
    """Nothing of a command but its id: any word of it may be a secret."""
    port = session.target.number if isinstance(session.target, Port) else None
    audit.record(tx, sandbox.organization_id, action, session.id, sandbox_id=sandbox.id, port=port)


def _key(sandbox_id: str, session_id: str) -> str:
    return f"{sandbox_id}/{session_id}"
