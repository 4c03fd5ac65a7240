"""The Runtime protocol, with a model of a guest in place of each VM."""

import asyncio
import json
import os
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

import spacebox
from spacebox.host import files, sockets
from spacebox.host.isolation.jail import Jail
from spacebox.host.processes import spawn_detached
from spacebox.model.sandbox.spec import MIB
from spacebox.runtime import select
from spacebox.runtime.base import DEVICES, DIRTY, MEMORY, MERGED, PAGES, STATE, VmError
from spacebox.runtime.microvm import pages
from tests.support.in_memory.guest.main import AGENT_FD, MONITOR_FD, OWNER_FD

NAME = "in-memory"
_MONITOR, _AGENT = "monitor.sock", "agent.sock"
_NO_DEVICES = b"no devices"
_IMPORT_PATH = [str(Path(__file__).parents[3]), str(Path(spacebox.__file__).parents[1])]
_PROGRAM = f"""
import sys
sys.path += {_IMPORT_PATH}
from tests.support.in_memory.guest.main import main
main(sys.argv[1])
"""


@dataclass(frozen=True)
class InMemoryMachine:
    jail: Jail

    stops_when_full = False

    async def connect(self):
        return await sockets.connect(self.jail.directory / _AGENT)

    async def pause(self):
        await self._order("pause")

    async def resume(self):
        await self._order("resume")

    async def is_paused(self):
        return (await self._order("status"))["paused"]

    async def is_out_of_room(self):
        return False

    async def capture(self, memory_bytes):
        assert await self.is_paused(), "only a paused VM can be captured"
        directory = self.jail.directory
        (directory / DIRTY).unlink(missing_ok=True)
        files.create_sparse(directory / DIRTY, memory_bytes)
        size = (await self._order(f"store {DIRTY}"))["stored"]
        (directory / STATE).write_bytes(_NO_DEVICES)
        return pages.Changes(directory / DIRTY, 0, [(0, size + -size % pages.PAGE)])

    async def save_base(self):
        await self.pause()
        await self._order(f"store {MEMORY}")
        (self.jail.directory / DEVICES).write_bytes(_NO_DEVICES)

    async def _order(self, order):
        loop = asyncio.get_running_loop()
        try:
            with await sockets.connect(self.jail.directory / _MONITOR) as connection:
                await loop.sock_sendall(connection, order.encode())
                return json.loads(await loop.sock_recv(connection, 1024))
        except (OSError, ValueError) as error:
            raise VmError("the in-memory VM has ended") from error


@dataclass(frozen=True)
class InMemoryRuntime:
    # A link to Python that bears our name, so that a list of processes says what they are.
    program: Path
    # The test run's process.
    owner: int

    name = NAME
    accelerator = "tcg"
    overhead_mib = 64
    fingerprint = (NAME,)

    @property
    def compatibility(self):
        return {"runtime": NAME}

    async def boot(self, vm, *, for_base=False):
        if for_base:
            files.create_sparse(vm.directory / MEMORY, vm.shape.memory_mib * MIB)
        return await self._launch(vm, None, paused=False)

    async def restore(self, vm):
        return await self._launch(vm, MEMORY, paused=False)

    async def load(self, vm, saved):
        (merged := vm.directory / MERGED).unlink(missing_ok=True)
        files.copy_sparse(vm.directory / MEMORY, merged)
        pages.unpack(saved / PAGES, merged)
        return await self._launch(vm, MERGED, paused=True)

    def trim(self):
        pass

    def close(self):
        pass

    async def _launch(self, vm, memory, *, paused):
        machine = InMemoryMachine(self.spawn(vm, memory, paused))
        try:
            await machine.is_paused()
        except BaseException:
            await machine.jail.destroy()
            raise
        return machine

    def spawn(self, vm, memory, paused):
        """As in a real jail, the process is recorded before it may start."""
        options = {"directory": str(vm.directory), "shape": asdict(vm.shape)}
        options |= {"memory": memory, "paused": paused}
        argv = [str(self.program), "-I", "-S", "-c", _PROGRAM, json.dumps(options)]
        with ExitStack() as stack:
            (held, release), owner = os.pipe(), os.pidfd_open(self.owner)
            for fd in (held, release, owner):
                stack.callback(os.close, fd)
            console = stack.enter_context((vm.directory / "console.log").open("wb")).fileno()
            fds = {0: held, 1: console, 2: console, OWNER_FD: owner}
            for number, name in ((MONITOR_FD, _MONITOR), (AGENT_FD, _AGENT)):
                fds[number] = stack.enter_context(sockets.listen(vm.directory / name)).fileno()
            process = spawn_detached(argv, fds)
            (jail := Jail(vm.directory, process, process, [])).record()
            os.write(release, b"\n")
        return jail


def link_program(directory):
    (program := directory / NAME).symlink_to(Path(sys.executable).resolve())
    return program


select._MACHINES[NAME] = InMemoryMachine
