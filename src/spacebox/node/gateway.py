"""The gateway's process, from the outside: starting it in its jail, finding it, and ordering it."""

import asyncio
import hashlib
import importlib.util
import os
import resource
import socket
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from spacebox.gateway import journal, orders
from spacebox.host import sockets
from spacebox.host.cgroups import Limits
from spacebox.host.jail import Jail, Jailer, JailSpec
from spacebox.model.values import MIB
from spacebox.vmm import launch
from spacebox.vmm.runtime import VmError

_SOCKET = "orders.sock"
_LIBRARIES = ("cryptography", "_cffi_backend", "dns", "h11", "h2", "hpack", "pydantic", "uvloop")
_START = "import sys; sys.path += sys.argv[1:]; from spacebox.gateway.main import main; main()"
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
                if await asyncio.wait_for(link.hear(), self.patience) == orders.code_version():
                    return link
            raise GatewayError("it did not start")
        except BaseException:
            link.connection.close()
            raise

    def _spec(self, listener: socket.socket) -> JailSpec:
        """It sees Python, its libraries and spacebox's code, and nothing of the home."""
        python = Path(sys.executable).resolve()
        own = [python, Path(sysconfig.get_path("stdlib")), Path(sys.base_prefix, "lib")]
        private = [path for path in own if not any(map(path.is_relative_to, launch.LIBRARIES))]
        specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
        sites = {
            Path(str(s.origin)).parents[1 if s.submodule_search_locations else 0] for s in specs
        }
        site_mounts = {f"/python/{n}": site for n, site in enumerate(sorted(sites))}
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        return JailSpec(
            f"gateway-{hashlib.sha256(bytes(self.directory)).hexdigest()[:16]}",
            self.directory,
            [str(python), "-I", "-S", "-B", "-c", _START, "/code", *site_mounts],
            Limits(2, self.memory_mib * MIB, 64, _MAX_FILE_BYTES, open_files),
            read_only={
                **{str(path): path for path in sorted(private) if path.exists()},
                **site_mounts,
                "/code/spacebox": Path(orders.__file__).parent.parent,
            },
            proc=True,
            system=launch.LIBRARIES,
            devices=[Path("/dev/null"), Path("/dev/urandom")],
            fds={orders.LISTENER_FD: listener.fileno()},
            network="host",
        )


async def stop(directory: Path) -> str:
    """Returns the end of what it printed."""
    if (jail := Jail.find(directory)) is None:
        return ""
    await jail.destroy()
    return launch.console_tail(jail)
