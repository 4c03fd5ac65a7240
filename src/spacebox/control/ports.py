"""Which of a sandbox's ports can be reached from outside, by whom, and the way to one."""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from spacebox.control.access import Access
from spacebox.control.sandboxes import owned
from spacebox.control.sessions import Handle, Sessions, Token, raise_once
from spacebox.model.errors import ConflictError, FailedPreconditionError, NotFoundError
from spacebox.model.node import Tunnel
from spacebox.model.records import Exposure, Sandbox
from spacebox.model.tasks import first
from spacebox.model.values import Once, Port, PortProtocol
from spacebox.model.vault import Vault
from spacebox.store import audit, exposures, sandboxes
from spacebox.store.database import Transaction

MAX_OPEN = 128
_MAX_CLOSED = 128
PassKind = Literal["link", "cookie"]
# Each sandbox has one token for all of it, and one for its ports.
TokenKind = Literal["sat", "trf"]
# E2B's agent and the code interpreter, which no default may expose.
_OURS = (49983, 49999)
PASS_SECONDS: dict[PassKind, int] = {"link": 3600, "cookie": 24 * 3600}


@dataclass(frozen=True)
class Passage:
    """Leave to use an open port, until any of `cuts` is set."""

    access: Access
    sandbox: Sandbox
    exposure: Exposure
    cuts: tuple[asyncio.Event, ...]

    async def carry(self, job: Callable[[Tunnel], Coroutine[Any, Any, None]]) -> None:
        async def connected() -> None:
            async with (await self.access.ports(self.sandbox)).connect(
                self.exposure.port
            ) as tunnel:
                await job(tunnel)

        await first(*map(raise_once, self.cuts), connected())


@dataclass(frozen=True)
class Ports:
    sessions: Sessions
    access: Access
    vault: Vault

    async def all(self, organization_id: str, sandbox_id: str) -> list[Exposure]:
        return await self.access.sandboxes.database.read(
            lambda tx: exposures.of(tx, owned(tx, organization_id, sandbox_id).id)
        )

    async def open(
        self, organization_id: str, sandbox_id: str, port: Port, *, public: bool
    ) -> Exposure:
        def change(tx: Transaction) -> tuple[Exposure, bool]:
            before = _opened(tx, owned(tx, organization_id, sandbox_id).id, port)
            after = replace(before, public=public, protocol=port.protocol, updated_at=time.time())
            exposures.put(tx, after)
            what = organization_id, "port.open", str(port.number)
            audit.record(tx, *what, sandbox_id=sandbox_id, public=public)
            return after, before.public and not public

        exposure, narrowed = await self.access.sandboxes.database.write(change)
        if narrowed:
            self.access.sandboxes.changes.announce(_key(sandbox_id, port.number))
        return exposure

    async def close(self, organization_id: str, sandbox_id: str, port: int) -> Exposure:
        """Its connections are cut, and its links and cookies are void for good."""

        def change(tx: Transaction) -> Exposure:
            if owned(tx, organization_id, sandbox_id).ingress:
                _opened(tx, sandbox_id, Port(port, "http"))
            if not (before := exposures.get(tx, sandbox_id, port)):
                raise NotFoundError(f"port {port} was never opened", resource="port")
            after = replace(before, open=False, public=False, updated_at=time.time())
            exposures.put(tx, after)
            audit.record(tx, organization_id, "port.close", str(port), sandbox_id=sandbox_id)
            closed = [each for each in exposures.of(tx, sandbox_id) if not each.open]
            for old in sorted(closed, key=lambda each: each.updated_at)[:-_MAX_CLOSED]:
                exposures.forget(tx, old)
            return after

        exposure = await self.access.sandboxes.database.write(change)
        self.access.sandboxes.changes.announce(_key(sandbox_id, port))
        return exposure

    async def create_session(
        self, organization_id: str, sandbox_id: str, port: Port, once: Once | None
    ) -> tuple[Handle, Token]:
        opening = partial(_opened, sandbox_id=sandbox_id, port=port)
        return await self.sessions.create(organization_id, sandbox_id, "port", port, once, opening)

    async def by_session(self, handle: Handle, protocol: PortProtocol) -> Passage:
        port = handle.session.port(protocol)
        if (passage := await self.find(handle.sandbox.id, port.number)) is None:
            raise ConflictError(f"port {port.number} has been closed", reason="port_not_open")
        self.sessions.note_attach(handle.session)
        return replace(passage, cuts=(*passage.cuts, handle.revoked))

    async def find(self, sandbox_id: str, port: int) -> Passage | None:
        """It is for the caller to check that whoever asks may use it."""
        cut = self.access.sandboxes.changes.next(_key(sandbox_id, port))
        sandbox, exposure = await self.access.sandboxes.database.read(
            lambda tx: (sandboxes.get(tx, sandbox_id), exposures.get(tx, sandbox_id, port))
        )
        if sandbox and sandbox.ingress and not exposure and 0 < port < 65536 and port not in _OURS:
            exposure = Exposure(
                sandbox_id, port, "http", sandbox.ingress.public, True, sandbox_id, 0, 0
            )
        if sandbox and exposure and exposure.open:
            return Passage(self.access, sandbox, exposure, (cut,))
        return None

    def token(self, sandbox_id: str, kind: TokenKind) -> str:
        return f"{kind}_{self.vault.fingerprint(f'token {kind} {sandbox_id}')}"

    def is_token(self, sandbox_id: str, kind: TokenKind, offered: str) -> bool:
        return hmac.compare_digest(offered.encode(), self.token(sandbox_id, kind).encode())

    def issue_pass(self, exposure: Exposure, kind: PassKind) -> str:
        return self._sign(exposure, kind, int(time.time()) + PASS_SECONDS[kind])

    def honours(self, exposure: Exposure, kind: PassKind, offered: str) -> bool:
        expiry = offered.partition(".")[0][:12]
        if not (offered.isascii() and expiry.isdecimal()) or int(expiry) < time.time():
            return False
        return hmac.compare_digest(offered, self._sign(exposure, kind, int(expiry)))

    def _sign(self, exposure: Exposure, kind: PassKind, expiry: int) -> str:
        return (
            f"{expiry}.{self.vault.fingerprint(f'preview {kind} {exposure.nonce} {expiry}')[:40]}"
        )


def _opened(tx: Transaction, sandbox_id: str, port: Port) -> Exposure:
    """Private, unless it is open already, or all the sandbox's ports are public."""
    already = [each for each in exposures.of(tx, sandbox_id) if each.open]
    if found := next((each for each in already if each.port == port.number), None):
        return found
    if len(already) >= MAX_OPEN:
        raise FailedPreconditionError(
            f"the sandbox already has {MAX_OPEN} open ports", field="port"
        )
    now, nonce = time.time(), secrets.token_hex(16)
    sandbox = sandboxes.get(tx, sandbox_id)
    public = bool(
        sandbox and sandbox.ingress and sandbox.ingress.public and port.number not in _OURS
    )
    made = Exposure(sandbox_id, port.number, port.protocol, public, True, nonce, now, now)
    exposures.put(tx, made)
    return made


def _key(sandbox_id: str, port: int) -> str:
    return f"{sandbox_id}:{port}"
