"""Commands: a session in the database, which becomes a process in the guest at first attach."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from spacebox.control.commands.limit_enforcer import LimitEnforcer
from spacebox.control.commands.output import Attachment
from spacebox.control.sandboxes.access import Access
from spacebox.control.sandboxes.service import owned
from spacebox.control.sessions.service import Handle, Sessions
from spacebox.model.errors import InvalidRequestError, NotFoundError, NotRunningError
from spacebox.model.records import Sandbox, Session
from spacebox.model.sandbox.commands import ProcessStatus
from spacebox.model.sandbox.lifecycle import ASLEEP, State, not_running
from spacebox.model.sandbox.lifetime import Use
from spacebox.store.database import Transaction
from spacebox.store.queries import idempotency, sessions


@dataclass(frozen=True)
class Commands:
    sessions: Sessions
    access: Access

    async def attach(
        self, handle: Handle, *, writable: bool, reading: bool = True, blocking: bool = False
    ) -> Attachment:
        """Start the process if this is the first attach. Unless `writable`, its input is empty."""
        session, command, service = handle.session, handle.session.command, self.access.sandboxes
        self.sessions.check_attachable(session)
        if command.pty and not (writable or session.started):
            raise InvalidRequestError(
                "a terminal is started by a WebSocket, or by `start`", field="pty"
            )
        use: Use = "access" if session.started else "command"
        processes = await self.access.processes(handle.sandbox, use)
        reconnect = self.access.reconnector(handle.sandbox, use, blocking=blocking)
        if session.started:
            status = await processes.status(session.id)
        else:
            # The agent starts each id once, so a race or a crash here can't run it twice.
            env = self.sessions.vault.env.open(session.sealed_env)
            command = replace(command, env=env, stdin=command.stdin and writable)
            linger = reading and not (command.stdin or command.pty)
            status = await processes.start(session.id, command, linger=linger)
        # Nobody need wait for this: it only matters once the agent has forgotten the id.
        self.sessions.note_attach(session)
        return Attachment(
            processes,
            handle,
            status,
            service.settings.reader_stall_seconds,
            partial(self.sessions.counted, session.sandbox_id),
            reconnect,
            LimitEnforcer(session.id, command, partial(service.node.processes, session.sandbox_id)),
            partial(self._refuse_sleep, handle.sandbox),
        )

    async def kill(self, handle: Handle) -> None:
        """With its descendants. One that has yet to start never will, even if that is under way."""
        pending = not handle.session.started
        if revoked := pending and handle.sandbox.state is not State.RUNNING:
            await self.sessions.revoke(handle)  # Now, since a wake may take long.
        try:
            await (await self.access.processes(handle.sandbox)).kill(handle.session.id)
        except (NotFoundError, NotRunningError):
            if not pending:
                raise
            if not revoked:
                await self.sessions.revoke(handle)

    async def cancel(self, organization_id: str, sandbox_id: str, keys: Sequence[str]) -> None:
        """Kill the command that one of these idempotency keys made, and let none make one later."""

        def find(tx: Transaction) -> list[str]:
            owned(tx, organization_id, sandbox_id)
            return [made for key in keys if (made := idempotency.cancel(tx, key))]

        for session_id in await self.access.sandboxes.database.write(find):
            await self.kill(
                await self.sessions.by_id(organization_id, sandbox_id, session_id, "process")
            )

    async def _refuse_sleep(self, sandbox: Sandbox) -> NoReturn:
        service = self.access.sandboxes
        sandbox = await service.changes.eventually(
            sandbox.id,
            partial(service.get, sandbox.organization_id, sandbox.id),
            lambda now: now.state in ASLEEP,
        )
        raise not_running(sandbox.id, sandbox.state, sandbox.failure)

    async def running(
        self, organization_id: str, sandbox_id: str
    ) -> list[tuple[Session, ProcessStatus]]:
        service = self.access.sandboxes
        processes = await self.access.processes(await service.get(organization_id, sandbox_id))
        statuses = {status.id: status for status in await processes.running()}
        known = await service.database.read(sessions.get_many, sandbox_id, statuses.keys())
        return [(session, statuses[session.id]) for session in known]

    async def recent(
        self, organization_id: str, sandbox_id: str, before: str | None, limit: int
    ) -> tuple[list[tuple[Session, ProcessStatus]], str | None]:
        """Running or ended, the newest first; and the cursor of the next page, if there is one."""
        sandbox = await self.access.sandboxes.get(organization_id, sandbox_id)
        processes = await self.access.processes(sandbox)
        page = await self.sessions.page(sandbox, "process", before, limit + 1)
        found = []
        for session in page[:limit]:
            with suppress(NotFoundError):  # It never started, or the guest has booted since.
                found.append((session, await processes.status(session.id)))
        return found, page[limit - 1].id.partition("_")[2] if len(page) > limit else None
