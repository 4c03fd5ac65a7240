"""Which of a sandbox's ports can be reached from outside, by whom, and the way to one."""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import attrs

from spacebox.control.accounts.revocations import depend_on_port, depend_on_session
from spacebox.control.operations.notifier import Notifier
from spacebox.control.ownership import owned_sandbox
from spacebox.control.sandboxes.access import PREFERS_WAKE, Access
from spacebox.control.sandboxes.service import Sandboxes
from spacebox.control.sessions import Handle, Sessions, Token, raise_when_revoked
from spacebox.model.errors import (
    ConflictError,
    FailedPreconditionError,
    NotFoundError,
    SpaceboxError,
)
from spacebox.model.node import Tunnel
from spacebox.model.operations import IdempotencyKey
from spacebox.model.records import Exposure, Sandbox
from spacebox.model.sandbox.spec import Port, PortProtocol
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import audit, exposures, sandboxes
from spacebox.util.tasks import first_completed

MAX_OPEN = 128
_MAX_CLOSED = 128
# E2B's agent and the code interpreter, which no default may expose.
_OURS = (49983, 49999)


@attrs.frozen(kw_only=True)
class PortAccess:
    """Leave to use an open port, until any of `cuts` is set."""

    _access: Access
    sandbox: Sandbox
    exposure: Exposure
    cuts: tuple[asyncio.Event, ...]

    async def connect(self, job: Callable[[Tunnel], Coroutine[Any, Any, None]]) -> None:
        async def connected() -> None:
            async with (await self._access.ports(self.sandbox)).connect(
                self.exposure.port
            ) as tunnel:
                await job(tunnel)

        await first_completed(*map(raise_when_revoked, self.cuts), connected())


@attrs.frozen(kw_only=True)
class Ports:
    _database: Database
    _notifier: Notifier
    _sandboxes: Sandboxes
    _sessions: Sessions
    _access: Access

    async def all(self, organization_id: str, sandbox_id: str) -> list[Exposure]:
        return await self._database.read(
            lambda tx: exposures.of(tx, owned_sandbox(tx, organization_id, sandbox_id).id)
        )

    async def open(
        self, organization_id: str, sandbox_id: str, port: Port, *, public: bool
    ) -> Exposure:
        def change(tx: Transaction) -> tuple[Exposure, bool]:
            before = _opened(tx, owned_sandbox(tx, organization_id, sandbox_id), port)
            after = replace(before, public=public, protocol=port.protocol, updated_at=time.time())
            exposures.put(tx, after)
            what = organization_id, "port.open", str(port.number)
            audit.record(tx, *what, sandbox_id=sandbox_id, public=public)
            return after, before.public and not public

        exposure, narrowed = await self._database.write(change)
        if narrowed:
            self._notifier.announce(_key(sandbox_id, port.number))
        if PREFERS_WAKE.get():  # A browser that follows the link would not wake it.
            with suppress(SpaceboxError):  # The port is open, whether or not it wakes.
                await self._access.ports(await self._sandboxes.get(organization_id, sandbox_id))
        return exposure

    async def close(self, organization_id: str, sandbox_id: str, port: int) -> Exposure:
        """Close a port. This cuts its connections, and voids its links and cookies permanently."""

        def change(tx: Transaction) -> Exposure:
            sandbox = owned_sandbox(tx, organization_id, sandbox_id)
            before = exposures.get(tx, sandbox_id, port)
            if before is None and sandbox.config.ingress:
                before = _new(sandbox_id, Port(port, "http"), public=False)
            if before is None:
                raise NotFoundError(f"port {port} was never opened", resource="port")
            after = replace(before, open=False, public=False, updated_at=time.time())
            exposures.put(tx, after)
            audit.record(tx, organization_id, "port.close", str(port), sandbox_id=sandbox_id)
            if not sandbox.config.ingress:  # Otherwise a port with no row is open.
                exposures.delete_closed(tx, sandbox_id, _MAX_CLOSED)
            return after

        exposure = await self._database.write(change)
        self._notifier.announce(_key(sandbox_id, port))
        return exposure

    async def create_session(
        self, organization_id: str, sandbox_id: str, port: Port, request_key: IdempotencyKey | None
    ) -> tuple[Handle, Token]:
        opening = partial(_opened, port=port)
        return await self._sessions.create(
            organization_id, sandbox_id, "port", port, request_key, opening
        )

    async def by_session(self, handle: Handle, protocol: PortProtocol) -> PortAccess:
        port = handle.session.port(protocol)
        if (access := await self.find(handle.sandbox.id, port.number)) is None:
            raise ConflictError(f"port {port.number} has been closed", reason="port_not_open")
        depend_on_session(handle.session, handle.revoked)
        self._sessions.record_attach(handle.session)
        return attrs.evolve(access, cuts=(*access.cuts, handle.revoked))

    async def find(self, sandbox_id: str, port: int) -> PortAccess | None:
        """Find an open port. The caller must check that whoever asks may use it."""
        cut = self._notifier.next(_key(sandbox_id, port))
        sandbox, exposure = await self._database.read(
            lambda tx: (sandboxes.get(tx, sandbox_id), exposures.get(tx, sandbox_id, port))
        )
        if (
            sandbox
            and sandbox.config.ingress
            and not exposure
            and 0 < port < 65536
            and port not in _OURS
        ):
            exposure = Exposure(
                sandbox_id=sandbox_id,
                port=port,
                protocol="http",
                public=sandbox.config.ingress.public,
                open=True,
                nonce=sandbox_id,
                created_at=0,
                updated_at=0,
            )
        if sandbox and exposure and exposure.open:
            depend_on_port(exposure, cut)
            return PortAccess(access=self._access, sandbox=sandbox, exposure=exposure, cuts=(cut,))
        return None


def _opened(tx: Transaction, sandbox: Sandbox, port: Port) -> Exposure:
    """Open a port. One that was open stays as public as it was; a closed one becomes private."""
    before, ingress = exposures.get(tx, sandbox.id, port.number), sandbox.config.ingress
    if before and before.open:
        return before
    if exposures.count_open(tx, sandbox.id) >= MAX_OPEN:
        raise FailedPreconditionError(
            f"the sandbox already has {MAX_OPEN} open ports", field="port"
        )
    public = bool(not before and ingress and ingress.public and port.number not in _OURS)
    exposures.put(tx, made := _new(sandbox.id, port, public=public))
    return made


def _new(sandbox_id: str, port: Port, *, public: bool) -> Exposure:
    now, nonce = time.time(), secrets.token_hex(16)
    return Exposure(
        sandbox_id=sandbox_id,
        port=port.number,
        protocol=port.protocol,
        public=public,
        open=True,
        nonce=nonce,
        created_at=now,
        updated_at=now,
    )


def _key(sandbox_id: str, port: int) -> str:
    return f"{sandbox_id}:{port}"
