"""The Runtime protocol, with a model of a guest in place of each VM.

It shares no file name or format with the microVM drivers, so a node that assumed theirs would fail.
"""

import asyncio
import json
import os
import shutil
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

import spacebox
from spacebox.host import files, sockets
from spacebox.host.isolation.jail import JAIL_RECORD, Jail
from spacebox.host.processes import spawn_detached
from spacebox.model.sandbox.spec import MIB
from spacebox.runtime import drivers
from spacebox.runtime.base import Capabilities, Driver, InstanceError, Layout
from spacebox.runtime.jailed import JailedInstance
from tests.support.in_memory.guest.main import AGENT_FD, MONITOR_FD, OWNER_FD

NAME = "in-memory"
# A base snapshot is BASE. A checkpoint is GUEST, and shares BASE although it has no need of it.
BASE, GUEST = "base.state", "guest.state"
LAYOUT = Layout(
    system=("kernel", "initrd", "tools"),
    mounted=("tools",),
    base=(BASE,),
    shared=(BASE,),
    scratch=(JAIL_RECORD, GUEST),
    processes=JAIL_RECORD,
)
_MONITOR, _AGENT = "monitor.sock", "agent.sock"
_IMPORT_PATH = [str(Path(__file__).parents[3]), str(Path(spacebox.__file__).parents[1])]
_PROGRAM = f"""
import sys
sys.path += {_IMPORT_PATH}
from tests.support.in_memory.guest.main import main
main(sys.argv[1])
"""


class InMemoryInstance(JailedInstance):
    pauses_when_disk_full = False
    kernel_release = "none"

    async def connect(self):
        return await sockets.connect(self.directory / _AGENT)

    async def pause(self):
        await self._order("pause")

    async def resume(self):
        await self._order("resume")

    async def is_paused(self):
        return (await self._order("status"))["paused"]

    async def is_blocked_on_disk(self):
        return False

    async def checkpoint(self, shape, folder):
        assert await self.is_paused(), "only a paused instance can be saved"
        await self._store(GUEST, folder)
        if not (self.directory / BASE).exists():
            return [GUEST]
        files.link_or_copy(self.directory / BASE, folder / BASE)
        return [BASE, GUEST]

    async def save_base(self, disk, folder):
        await self.pause()
        await self._store(BASE, folder)
        files.link_or_copy(disk.file, folder / disk.name)

    async def grow(self, spec, drive):
        pass

    def limit_vcpus(self, count):
        return False

    async def _store(self, name, folder):
        (self.directory / name).touch()
        await self._order(f"store {name}")
        shutil.move(self.directory / name, folder / name)

    async def _order(self, order):
        loop = asyncio.get_running_loop()
        try:
            with await sockets.connect(self.directory / _MONITOR) as connection:
                await loop.sock_sendall(connection, order.encode())
                return json.loads(await loop.sock_recv(connection, 1024))
        except (OSError, ValueError) as error:
            raise InstanceError("the in-memory instance has ended") from error


@dataclass(frozen=True)
class InMemoryRuntime:
    # A link to Python that bears our name, so that a list of processes says what they are.
    program: Path
    # The test run's process.
    owner: int
    base_snapshots: bool

    name = NAME
    layout = LAYOUT
    accelerator = "tcg"
    overhead_mib = 64
    fingerprint = (NAME,)

    @property
    def compatibility(self):
        return {"runtime": NAME}

    @property
    def capabilities(self):
        return Capabilities(
            hardware_isolation=False, base_snapshots=self.base_snapshots, builds=True
        )

    def prepare(self, spec, system, base):
        for name in LAYOUT.system:
            files.link_or_copy(system / name, spec.directory / name)
        if base:
            files.link_or_copy(base / BASE, spec.directory / BASE)
            files.copy_sparse(base / spec.disk.name, spec.disk.file)
        else:
            self.format_disk(spec.disk.file, spec.shape.disk_mib)

    def format_disk(self, path, size_mib):
        files.create_sparse(path, size_mib * MIB)

    async def boot(self, spec, *, for_base=False):
        assert self.base_snapshots or not for_base
        return await self._launch(spec, None, paused=False)

    async def start_from_base(self, spec):
        return await self._launch(spec, BASE, paused=False)

    async def restore(self, spec, folder):
        return await self._launch(spec, str(folder / GUEST), paused=True)

    def trim(self):
        pass

    def close(self):
        pass

    async def _launch(self, spec, memory, *, paused):
        instance = InMemoryInstance(self.spawn(spec, memory, paused))
        try:
            await instance.is_paused()
        except BaseException:
            await instance.destroy()
            raise
        return instance

    def spawn(self, spec, memory, paused):
        """As in a real jail, the process is recorded before it may start."""
        options = {"directory": str(spec.directory), "shape": asdict(spec.shape)}
        options |= {"memory": memory, "paused": paused}
        argv = [str(self.program), "-I", "-S", "-c", _PROGRAM, json.dumps(options)]
        with ExitStack() as stack:
            (held, release), owner = os.pipe(), os.pidfd_open(self.owner)
            for fd in (held, release, owner):
                stack.callback(os.close, fd)
            console = stack.enter_context((spec.directory / "console.log").open("wb")).fileno()
            fds = {0: held, 1: console, 2: console, OWNER_FD: owner}
            for number, name in ((MONITOR_FD, _MONITOR), (AGENT_FD, _AGENT)):
                fds[number] = stack.enter_context(sockets.listen(spec.directory / name)).fileno()
            process = spawn_detached(argv, fds)
            (jail := Jail(spec.directory, process, process, [])).record()
            os.write(release, b"\n")
        return jail


def link_program(directory):
    (program := directory / NAME).symlink_to(Path(sys.executable).resolve())
    return program


def _flatten(folder):
    """Give the checkpoint a base of its own, as the microVM drivers do."""
    if not (base := folder / BASE).exists():
        return [GUEST]
    files.unlink(base)
    shutil.copyfile(folder / GUEST, base)
    return [BASE, GUEST]


drivers.DRIVERS[NAME] = Driver(layout=LAYOUT, adopt=InMemoryInstance.adopt, flatten=_flatten)
