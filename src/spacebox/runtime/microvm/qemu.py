"""The QEMU driver. It runs on KVM, or emulates the CPU."""

import asyncio
import logging
import os
import re
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from qemu.qmp import EventListener, QMPClient, QMPError

from spacebox.config.settings import Settings
from spacebox.host import files, programs, sockets
from spacebox.host.arch import Arch
from spacebox.host.isolation.jail import LIBRARIES, Jailer, JailSpec
from spacebox.host.threads import in_launch_thread
from spacebox.model.errors import HostError
from spacebox.model.sandbox.spec import MIB, Accelerator
from spacebox.runtime import jailed
from spacebox.runtime.base import Capabilities, Drive, Driver, InstanceError, InstanceSpec
from spacebox.runtime.microvm import pages, qemu_command, vm
from spacebox.runtime.microvm.qemu_command import (
    AGENT_FD,
    DEVICES_FD,
    MEMORY_FD,
    MONITOR_FD,
    QemuCommand,
)
from spacebox.runtime.microvm.vm import DEVICES, KERNEL_FILES, MEMORY, PAGES, STATE
from spacebox.util.tasks import with_timeout

NAME = "qemu"
OLDEST = (7, 2)
_MONITOR = "monitor.sock"
_AGENT = "agent.sock"
_MONITOR_SECONDS = 60
_SEALED_BASES = 4
# RAM is in a file of its own, so the migration stream need only hold the devices.
_DEVICES_ONLY = {
    "capabilities": [{"capability": name, "state": True} for name in ("x-ignore-shared", "events")]
}
_EVENTS = {"capabilities": [{"capability": "events", "state": True}]}
_RAM_STARTS = (0, 0x4000_0000)  # On `microvm`, and on Arm's `virt`.
# A stream of devices alone has neither of these sections.
_DEVICES_ALONE = ["-global", "migration.send-configuration=off", "-machine", "suppress-vmdesc=on"]

logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)  # Its errors are raised to us as well.


class QemuVm(vm.MicroVm):
    async def connect(self) -> socket.socket:
        return await sockets.connect(self.directory / _AGENT)

    async def pause(self) -> None:
        await self._execute("stop")

    async def resume(self) -> None:
        await self._execute("cont")

    async def is_paused(self) -> bool:
        status = (await self._execute("query-status"))["status"]
        if status not in ("running", "paused", "io-error"):
            raise InstanceError("the VM has stopped with an internal error")
        return bool(status != "running")

    @property
    def pauses_when_disk_full(self) -> bool:
        """False for a VM that the first release started."""
        with suppress(FileNotFoundError, ProcessLookupError):
            if program := self._jail.program:
                argv = Path(f"/proc/{program.pid}/cmdline").read_bytes()
                return qemu_command.STOP_AT_WRITE_ERROR.encode() in argv
        return False

    async def is_blocked_on_disk(self) -> bool:
        return bool((await self._execute("query-status"))["status"] == "io-error")

    async def _rescan(self, drive: Drive) -> None:
        size = drive.file.stat().st_size
        async with self._monitor() as qmp:
            await qmp.execute("block_resize", {"device": drive.name, "size": size})

    async def _write_base(self) -> None:
        # Saved while running, so that a restored VM starts by itself.
        async with self._connection() as (qmp, connection):
            with (self.directory / DEVICES).open("wb") as file:
                # qemu.qmp's own way to do this fails on uvloop's sockets.
                socket.send_fds(connection, [b" "], [file.fileno()])
                await qmp.execute("getfd", {"fdname": DEVICES})
            await qmp.execute("migrate-set-capabilities", _DEVICES_ONLY)
            await _migrate(qmp, "migrate", f"fd:{DEVICES}", until=_migration_completed)

    async def _capture(self, memory_bytes: int) -> pages.DirtyMemory:
        async with self._monitor() as qmp:
            # Despite its name, this is how any VM saves its devices without its RAM.
            await qmp.execute("xen-save-devices-state", {"filename": f"/vm/{STATE}", "live": False})
            pid, origin = await self._find_memory(qmp)
        changed = pages.private_ranges(pid, origin, memory_bytes)
        return pages.DirtyMemory(Path(f"/proc/{pid}/mem"), origin, changed)

    async def load_base(self) -> None:
        async with self._monitor() as qmp:
            await qmp.execute("migrate-set-capabilities", _DEVICES_ONLY)
            uri = f"fd:{DEVICES_FD}"
            await _migrate(qmp, "migrate-incoming", uri, lambda event: event["event"] == "RESUME")

    async def load_checkpoint(self, changed_pages: Path) -> None:
        async with self._monitor() as qmp:
            pid, origin = await self._find_memory(qmp)
        await asyncio.to_thread(pages.unpack, changed_pages, Path(f"/proc/{pid}/mem"), origin)
        async with self._monitor() as qmp:
            await qmp.execute("migrate-set-capabilities", _EVENTS)
            await _migrate(qmp, "migrate-incoming", f"fd:{DEVICES_FD}", _migration_completed)

    async def _find_memory(self, qmp: QMPClient) -> tuple[int, int]:
        """Return QEMU's pid and the address of the guest's RAM. A lie harms only this VM."""
        for start in _RAM_STARTS:
            reply = await qmp.execute(
                "human-monitor-command", {"command-line": f"gpa2hva {start:#x}"}
            )
            found = re.search(r"\(ram\) is (0x[0-9a-f]{1,13}000)\b", str(reply))
            if found and (program := self._jail.program):
                return program.pid, int(found[1], 16)
        raise InstanceError("QEMU does not say where the guest's memory is")

    async def _execute(self, command: str) -> Any:
        async with self._monitor() as qmp:
            return await qmp.execute(command)

    @asynccontextmanager
    async def _monitor(self) -> AsyncIterator[QMPClient]:
        async with self._connection() as (qmp, _):
            yield qmp

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[tuple[QMPClient, socket.socket]]:
        """Connect for one job. On a lasting connection, a broken VMM could pile up events."""
        qmp = QMPClient()
        try:
            async with asyncio.timeout(_MONITOR_SECONDS):
                connection = await sockets.connect(self.directory / _MONITOR)
                await qmp.connect(connection)
                yield qmp, connection
        except (QMPError, OSError, EOFError) as error:
            raise InstanceError(f"QEMU failed: {str(error) or 'it does not answer'}") from error
        finally:
            with suppress(QMPError, OSError, EOFError):
                await qmp.disconnect()


async def _migrate(
    qmp: QMPClient, command: str, uri: str, until: Callable[[Mapping[str, Any]], bool]
) -> None:
    listener = EventListener(("MIGRATION", "RESUME"))
    with qmp.listen(listener):
        await qmp.execute(command, {"uri": uri})
        while True:
            try:
                event = await with_timeout(listener.get(), 0.5)
            except TimeoutError:
                await qmp.execute("query-status")  # Raises if QEMU has gone.
                continue
            if until(event):
                return
            if event.get("data") == {"status": "failed"}:
                raise InstanceError("QEMU could not move the state of the VM's devices")


def _migration_completed(event: Mapping[str, Any]) -> bool:
    return bool(event.get("data") == {"status": "completed"})


DRIVER = Driver(layout=vm.LAYOUT, adopt=QemuVm.adopt, flatten=vm.flatten)


class _BaseFile(NamedTuple):
    inode: int
    written: int
    blocks: int


class Qemu:
    name = NAME
    layout = vm.LAYOUT
    prepare = staticmethod(vm.prepare)
    format_disk = staticmethod(vm.format_disk)

    def __init__(
        self,
        arch: Arch,
        accelerator: Accelerator,
        jailer: Jailer,
        settings: Settings,
        *,
        network: bool,
    ) -> None:
        self.accelerator = accelerator
        emulated = accelerator == "tcg"
        self.capabilities = Capabilities(
            hardware_isolation=not emulated, base_snapshots=True, builds=True
        )
        self.overhead_mib = 64 + (qemu_command.TRANSLATION_CACHE_MIB if emulated else 0)
        binary = Path(programs.require(f"qemu-system-{arch.name}")).resolve()
        self._banner = programs.run(str(binary), "--version").decode().partition("\n")[0]
        self.version = tuple(int(part) for part in re.findall(r"\d+", self._banner)[:2])
        if self.version < OLDEST:
            raise HostError(f"QEMU 7.2 or later is needed, and this is {self._banner}")
        self.command = QemuCommand(
            binary=binary,
            arch=arch,
            accelerator=accelerator,
            disk_mib_per_second=settings.disk_mib_per_second,
            disk_iops=settings.disk_iops,
            network=network,
        )
        self._jailer = jailer
        self._sealed: dict[_BaseFile, int] = {}
        self._sealing = asyncio.Lock()

    @property
    def fingerprint(self) -> Sequence[str]:
        cpu = vm.host_cpu() if self.accelerator == "kvm" else ""
        machine = replace(self.command, binary=Path(), disk_mib_per_second=0, disk_iops=0)
        return [self._banner, cpu, *machine.argv(vm.BLANK_SPEC, "")]

    @property
    def compatibility(self) -> dict[str, str]:
        version = ".".join(map(str, self.version))
        return vm.compatibility(NAME, version, self.accelerator, network=self.command.network)

    async def boot(self, spec: InstanceSpec, *, for_base: bool = False) -> QemuVm:
        backend, writable = "memory-backend-ram", []
        if for_base:
            files.create_sparse(spec.directory / MEMORY, spec.shape.memory_mib * MIB)
            backend = f"memory-backend-file,mem-path=/vm/{MEMORY},share=on"
            writable.append(MEMORY)
        argv = self.command.argv(spec, backend)
        async with self._launch(spec, argv, [], writable, {}) as machine:
            return machine

    async def start_from_base(self, spec: InstanceSpec) -> QemuVm:
        async with self._incoming(spec, spec.directory / DEVICES, []) as machine:
            await machine.load_base()
            return machine

    async def restore(self, spec: InstanceSpec, folder: Path) -> QemuVm:
        async with self._incoming(spec, folder / DEVICES, ["-S", *_DEVICES_ALONE]) as machine:
            await machine.load_checkpoint(folder / PAGES)
            return machine

    @asynccontextmanager
    async def _incoming(
        self, spec: InstanceSpec, devices: Path, options: list[str]
    ) -> AsyncIterator[QemuVm]:
        """Start a QEMU that maps MEMORY copy-on-write, and waits for the state of its devices."""
        with ExitStack() as stack:
            fds = {DEVICES_FD: stack.enter_context(devices.open("rb")).fileno()}
            if self.version >= (8, 2):
                read_only = [MEMORY]
                source = f"mem-path=/vm/{MEMORY},readonly=on,rom=off"
            else:
                # Older versions open the file for writing even to map it privately.
                fds[MEMORY_FD] = await self._seal(spec.directory / MEMORY)
                stack.callback(os.close, fds[MEMORY_FD])
                read_only, source = [], f"mem-path=/proc/self/fd/{MEMORY_FD}"
            backend = f"memory-backend-file,share=off,{source}"
            argv = self.command.argv(spec, backend)
            argv += ["-incoming", "defer", *options]
            async with self._launch(spec, argv, read_only, [], fds) as machine:
                yield machine

    def trim(self) -> None:
        """Drop sealed bases that have doubled. Guests fill their holes, and they never shrink."""
        for key, fd in list(self._sealed.items()):
            if os.fstat(fd).st_blocks > 2 * key.blocks:
                os.close(self._sealed.pop(key))

    def close(self) -> None:
        while self._sealed:
            os.close(self._sealed.popitem()[1])

    async def _seal(self, memory: Path) -> int:
        """Return a new descriptor of the sealed copy that all VMs from this base share."""
        status = memory.stat()
        key = _BaseFile(status.st_ino, status.st_mtime_ns, status.st_blocks)
        async with self._sealing:
            fd = self._sealed.pop(key, None) or await in_launch_thread(files.sealed_memory, memory)
            self._sealed[key] = fd
            if len(self._sealed) > _SEALED_BASES:
                os.close(self._sealed.pop(next(iter(self._sealed))))
            return os.dup(fd)

    @asynccontextmanager
    async def _launch(
        self,
        spec: InstanceSpec,
        argv: list[str],
        read_only: Sequence[str],
        writable: Sequence[str],
        fds: dict[int, int],
    ) -> AsyncIterator[QemuVm]:
        # The first VM to touch a hole in a sealed base is charged for it, and for its own copy.
        overhead = self.overhead_mib + (spec.shape.memory_mib if MEMORY_FD in fds else 0)
        vm.create_empty(spec, STATE)
        binary = self.command.binary
        prefix = binary.parent.parent
        system = [binary, prefix / "share/qemu", prefix / "lib"]
        system += LIBRARIES
        devices = [Path("/dev/null"), Path("/dev/urandom")]
        devices += [vm.TUN] if self.command.network else []
        with ExitStack() as listeners:
            for number, name in ((MONITOR_FD, _MONITOR), (AGENT_FD, _AGENT)):
                listener = listeners.enter_context(sockets.listen(spec.directory / name))
                fds = fds | {number: listener.fileno()}
            jail_spec = JailSpec(
                spec.name,
                spec.directory,
                argv,
                vm.limits_for(spec, overhead),
                read_only=vm.mounts(spec, [*KERNEL_FILES, *read_only], writable=False),
                writable=vm.mounts(spec, [*writable, STATE], writable=True),
                system=list(dict.fromkeys(system)),
                devices=[*devices, vm.KVM] if self.accelerator == "kvm" else devices,
                proc=MEMORY_FD in fds,
                fds=fds,
                network="tap" if self.command.network else "none",
            )
            async with jailed.starting(self._jailer, jail_spec) as jail:
                listeners.close()  # Now a connection fails if QEMU is gone, rather than wait.
                yield QemuVm(jail)
