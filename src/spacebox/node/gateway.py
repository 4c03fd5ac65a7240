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

from spacebox.gateway import journal, orders
from spacebox.host import interpreter, sockets
from spacebox.host.cgroups import Limits
from spacebox.host.jail import Jail, Jailer, JailSpec
from spacebox.model.tasks import in_time
from spacebox.model.values import MIB
from spacebox.vmm import launch
from spacebox.vmm.runtime import VmError

_SOCKET = "orders.sock"
_LIBRARIES = ("cryptography", "_cffi_backend", "dns", "h11", "h2", "hpack", "pydantic", "uvloop")
_MAX_FILE_BYTES = max(journal.FILE_BYTES, 16 * MIB)


class GatewayError(VmError):
    """It has ended, hangs or makes no sense."""


@dataclass(frozen=True)
class Link:
    jail: Jail
    connection: socket.socket
    patience: float

    async def order(self, order: orders.Order, fds: Sequence[int] = ()) -> orders.Reply:
        try:
            async with asyncio.timeout(self.patience):
                await orders.send(self.connection, orders.ORDER.dump_json(order), fds)
                return orders.REPLY.validate_json(await self.hear())
        except (OSError, ValueError) as error:
            raise GatewayError("it does not answer") from error

    async def hear(self) -> bytes:
        payload, unwanted = await orders.receive(self.connection)
        for fd in unwanted:
            os.close(fd)
        return payload


@dataclass(frozen=True)
class GatewayProcess:
    directory: Path
    jailer: Jailer
    memory_mib: int
    patience: float

    async def link(self) -> Link:
        """To the one that an earlier server left, if it is sound and ours. Else to a new one."""
        if jail := Jail.find(self.directory):
            with suppress(GatewayError):
                return await self._connect(jail)
            await jail.destroy()
        self.directory.mkdir(mode=0o700, exist_ok=True)
        with sockets.listen(self.directory / _SOCKET) as listener:
            async with launch.launching(self.jailer, self._spec(listener)) as jail:
                listener.close()
                return await self._connect(jail)

    async def _connect(self, jail: Jail) -> Link:
        try:
            link = Link(jail, await sockets.connect(self.directory / _SOCKET), self.patience)
        except OSError as error:
            raise GatewayError("it has ended") from error
        try:
            with suppress(OSError):
                if await in_time(link.hear(), self.patience) == orders.code_version():
                    return link
            raise GatewayError("it did not start")
        except BaseException:
            link.connection.close()
            raise

    def _spec(self, listener: socket.socket) -> JailSpec:
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        python = interpreter.jail_spec(
            f"gateway-{hashlib.sha256(bytes(self.directory)).hexdigest()[:16]}",
            self.directory,
            "spacebox.gateway.main",
            Limits(2, self.memory_mib * MIB, 64, _MAX_FILE_BYTES, open_files),
            _LIBRARIES,
        )
        return replace(python, fds={orders.LISTENER_FD: listener.fileno()}, network="host")


async def stop(directory: Path) -> str:
    """Returns the end of what it printed."""
    if (jail := Jail.find(directory)) is None:
        return ""
    await jail.destroy()
    return launch.console_tail(jail)
