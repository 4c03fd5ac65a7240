"""The gateway's process, from the outside: starting it in its jail, finding it, and ordering it."""

import asyncio
import hashlib
import os
import resource
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from spacebox.gateway import control_protocol
from spacebox.gateway.records import journal
from spacebox.host import sockets
from spacebox.host.isolation import python_jail
from spacebox.host.isolation.cgroups import JailLimits
from spacebox.host.isolation.jail import Jail, Jailer, JailSpec
from spacebox.model.sandbox.spec import MIB
from spacebox.runtime import jailed
from spacebox.runtime.base import InstanceError
from spacebox.util.tasks import with_timeout

_SOCKET = "orders.sock"
_LIBRARIES = ("cryptography", "_cffi_backend", "dns", "h11", "h2", "hpack", "pydantic", "uvloop")
_MAX_FILE_BYTES = max(journal.FILE_BYTES, 16 * MIB)


class GatewayError(InstanceError):
    """The gateway has ended, hangs, or sent an invalid reply."""


@dataclass(frozen=True)
class Link:
    jail: Jail
    connection: socket.socket
    timeout: float

    async def order(
        self, order: control_protocol.ControlRequest, fds: Sequence[int] = ()
    ) -> control_protocol.Reply:
        try:
            async with asyncio.timeout(self.timeout):
                await control_protocol.send(
                    self.connection, control_protocol.REQUEST.dump_json(order), fds
                )
                return control_protocol.REPLY.validate_json(await self.hear())
        except (OSError, ValueError) as error:
            raise GatewayError("it does not answer") from error

    async def hear(self) -> bytes:
        payload, unwanted = await control_protocol.receive(self.connection)
        for fd in unwanted:
            os.close(fd)
        return payload


@dataclass(frozen=True)
class GatewayProcess:
    directory: Path
    jailer: Jailer
    memory_mib: int
    timeout: float

    async def link(self) -> Link:
        """Connect to the gateway that an earlier server left, if it is usable, or start one."""
        if jail := Jail.find(self.directory):
            with suppress(GatewayError):
                return await self._connect(jail)
            await jail.destroy()
        self.directory.mkdir(mode=0o700, exist_ok=True)
        with sockets.listen(self.directory / _SOCKET) as listener:
            async with jailed.starting(self.jailer, self._spec(listener)) as jail:
                listener.close()
                return await self._connect(jail)

    async def _connect(self, jail: Jail) -> Link:
        try:
            link = Link(jail, await sockets.connect(self.directory / _SOCKET), self.timeout)
        except OSError as error:
            raise GatewayError("it has ended") from error
        try:
            with suppress(OSError):
                if await with_timeout(link.hear(), self.timeout) == control_protocol.code_version():
                    return link
            raise GatewayError("it did not start")
        except BaseException:
            link.connection.close()
            raise

    def _spec(self, listener: socket.socket) -> JailSpec:
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        python = python_jail.jail_spec(
            f"gateway-{hashlib.sha256(bytes(self.directory)).hexdigest()[:16]}",
            self.directory,
            "spacebox.gateway.main",
            JailLimits(2, self.memory_mib * MIB, 64, _MAX_FILE_BYTES, open_files),
            _LIBRARIES,
        )
        return replace(
            python, fds={control_protocol.LISTENER_FD: listener.fileno()}, network="host"
        )


async def stop(directory: Path) -> str:
    """Returns the end of what it printed."""
    if (jail := Jail.find(directory)) is None:
        return ""
    await jail.destroy()
    return jailed.console_tail(jail)
