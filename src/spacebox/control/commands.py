"""Commands: a session in the database, which becomes a process in the guest at first attach."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from spacebox.control.access import Access, will_wake
from spacebox.control.keys import hash_secret
from spacebox.control.sandboxes import Sandboxes, owned
from spacebox.control.streams import Attachment
from spacebox.model.errors import ConflictError, NotFoundError, RateLimitedError, UnauthorizedError
from spacebox.model.ids import new_id
from spacebox.model.lifecycle import ON_THE_WAY_UP, Action, State, not_running
from spacebox.model.records import Sandbox, Session
from spacebox.model.values import Command, Once, ProcessStatus
from spacebox.store import idempotency, sandboxes, sessions
from spacebox.store.database import Database, Transaction

SESSION_SECONDS = 24 * 3600
TOKEN_SECONDS = 300
MAX_STREAMS = 512


@dataclass(frozen=True)
class Handle:
    """A session that the caller has been found to own, and its sandbox as of that moment."""

    sandbox: Sandbox
    session: Session


@dataclass(frozen=True)
class Token:
    secret: str
    expires_at: float


@dataclass(frozen=True)
class Commands:
    database: Database
    sandboxes: Sandboxes
    access: Access
    _streams: Counter[str] = field(default_factory=Counter)

    async def create(
        self, organization_id: str, sandbox_id: str, command: Command, once: Once | None
    ) -> tuple[Handle, Token]:
        now = time.time()
        token = Token(f"dpt_{secrets.token_hex(32)}", now + TOKEN_SECONDS)

        def accept(tx: Transaction) -> Handle:
            sandbox = owned(tx, organization_id, sandbox_id)
            if earlier := idempotency.recall(tx, once):
                if (session := sessions.get(tx, sandbox_id, earlier)) is None:
                    raise ConflictError("the command's session has ended", reason="session_ended")
            elif (
                sandbox.state is State.RUNNING
                or sandbox.state in ON_THE_WAY_UP
                or will_wake(sandbox, "command")
            ):
                session = Session(new_id("proc"), sandbox_id, command, False, now, now)
                sessions.insert(tx, session)
                idempotency.remember(tx, once, session.id)
            else:
                raise not_running(sandbox_id, sandbox.state, sandbox.failure)
            sessions.add_token(tx, session, hash_secret(token.secret), token.expires_at)
            return Handle(sandbox, session)

        handle = await self.database.write_unsynced(accept)
        self.sandboxes.activity.note_use(sandbox_id, "command")
        if will_wake(handle.sandbox, "command") and not handle.session.started:
            await self.sandboxes.act(organization_id, sandbox_id, Action.WAKE)
        return handle, token

    async def by_token(self, session_id: str, token: str) -> Handle:
        def find(tx: Transaction) -> Handle:
            session = sessions.by_token(tx, hash_secret(token))
            if session and session.id == session_id:
                sandbox = sandboxes.get(tx, session.sandbox_id)
                assert sandbox
                return Handle(sandbox, session)
            if not sessions.exists(tx, session_id):
                raise NotFoundError("there is no such session", resource="session")
            raise UnauthorizedError("the session token is wrong or has expired")

        return await self.database.read(find)

    async def by_id(self, organization_id: str, sandbox_id: str, process_id: str) -> Handle:
        def find(tx: Transaction) -> Handle:
            sandbox = owned(tx, organization_id, sandbox_id)
            if (session := sessions.get(tx, sandbox_id, process_id)) is None:
                raise NotFoundError("the sandbox has no such process", resource="process")
            return Handle(sandbox, session)

        return await self.database.read(find)

    async def attach(self, handle: Handle, *, writable: bool, reading: bool = True) -> Attachment:
        """Start the process if this is the first attach. Unless `writable`, its input is empty."""
        session = handle.session
        if self._streams[session.sandbox_id] >= MAX_STREAMS:
            raise RateLimitedError(f"the sandbox already has {MAX_STREAMS} open streams")
        processes = await self.access.processes(
            handle.sandbox, "access" if session.started else "command"
        )
        if session.started:
            status = await processes.status(session.id)
        else:
            # The agent starts each id once, so a race or a crash here can't run it twice.
            command = replace(session.command, stdin=session.command.stdin and writable)
            status = await processes.start(
                session.id, command, linger=reading and not command.stdin
            )
            # Nobody need wait for this: it only matters once the agent has forgotten the id.
            self.database.write_soon(sessions.mark_started, session)
        stall_seconds = self.sandboxes.settings.reader_stall_seconds
        counted = partial(self._counted, session.sandbox_id)
        return Attachment(
            processes,
            session.id,
            status,
            stall_seconds,
            counted,
            partial(self.access.processes_once_awake, handle.sandbox),
        )

    async def running(
        self, organization_id: str, sandbox_id: str
    ) -> list[tuple[Session, ProcessStatus]]:
        processes = await self.access.processes(
            await self.sandboxes.get(organization_id, sandbox_id)
        )
        statuses = {status.id: status for status in await processes.running()}
        known = await self.database.read(sessions.get_many, sandbox_id, statuses.keys())
        return [(session, statuses[session.id]) for session in known]

    @contextmanager
    def _counted(self, sandbox_id: str) -> Iterator[None]:
        self._streams[sandbox_id] += 1
        try:
            yield
        finally:
            self._streams[sandbox_id] -= 1
            if not self._streams[sandbox_id]:
                del self._streams[sandbox_id]
