"""The Node protocol, for the host that we run on."""

import asyncio
import shutil
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self

import structlog
from pydantic import ValidationError

from spacebox.host import files, memory
from spacebox.host.jail import Jail
from spacebox.images.templates import IMAGE, Manifest
from spacebox.model.errors import CapacityError, NotFoundError, UnavailableError
from spacebox.model.ids import check_id, is_id
from spacebox.model.lifecycle import State, not_running
from spacebox.model.settings import Settings
from spacebox.model.values import MIB, Boot, NodeInfo, SandboxReport, SandboxSpec, Shape, Template
from spacebox.node.equipment import Equipment
from spacebox.node.files import GuestFiles
from spacebox.node.launcher import Launcher
from spacebox.node.processes import GuestProcesses
from spacebox.node.record import Record
from spacebox.node.sandbox import HostedSandbox, Surroundings

log = structlog.get_logger()


class LocalNode:
    def __init__(
        self, directory: Path, equipment: Equipment, settings: Settings, tasks: asyncio.TaskGroup
    ) -> None:
        self._directory = directory
        self._equipment = equipment
        self._settings = settings
        self._launcher = Launcher(equipment, settings)
        self._lost: asyncio.Queue[str] = asyncio.Queue()
        self._surroundings = Surroundings(settings, tasks, self._lost.put_nowait)
        self._sandboxes: dict[str, HostedSandbox] = {}
        runtime = equipment.runtime
        self.info = NodeInfo(
            id=socket.gethostname(),
            runtime=runtime.name,
            accelerator=runtime.accelerator,
            memory_mib=settings.capacity_memory_mib or memory.total_mib(),
            vm_overhead_mib=runtime.overhead_mib,
        )

    @classmethod
    @asynccontextmanager
    async def open(
        cls, directory: Path, equipment: Equipment, settings: Settings
    ) -> AsyncIterator[Self]:
        """Adopt the VMs in `directory`, and leave them running at the end."""
        directory.mkdir(mode=0o700, exist_ok=True)
        async with asyncio.TaskGroup() as tasks:
            node = cls(directory, equipment, settings, tasks)
            try:
                found = [path for path in directory.iterdir() if is_id("sbx", path.name)]
                await asyncio.gather(*map(node._adopt, found))
                yield node
            finally:
                for sandbox in list(node._sandboxes.values()):
                    await sandbox.let_go(UnavailableError("the server is shutting down"))
                equipment.runtime.close()

    async def templates(self) -> list[Template]:
        found = []
        for name, folder in self._equipment.assets.templates.items():
            manifest = Manifest.read(folder)
            found.append(
                Template(
                    name=name,
                    description=manifest.description,
                    digest=manifest.digest,
                    arch=self._equipment.arch.name,
                    size_bytes=(folder / IMAGE).stat().st_size,
                    built_at=manifest.built_at,
                    base_snapshots=self._equipment.bases.shapes(name),
                )
            )
        return found

    async def check_room(self, shape: Shape) -> None:
        if shutil.disk_usage(self._directory).free < self._settings.min_free_disk_mib * MIB:
            raise CapacityError("the host's disk is nearly full", resource="disk")
        if memory.available_mib() < min(shape.memory_mib, 256) + self.info.vm_overhead_mib:
            raise CapacityError("the host is nearly out of memory", resource="memory")

    async def create(self, spec: SandboxSpec) -> Boot:
        if spec.id not in self._sandboxes:
            directory = self._place(spec.id)
            try:
                launched = await self._launcher.create(spec, directory)
                sandbox = HostedSandbox(directory, launched.record, self._surroundings)
                await sandbox.take(launched)
            except Exception:
                await _erase(directory)
                raise
            self._sandboxes[spec.id] = sandbox
        return self._sandboxes[spec.id].record.boot

    async def start(self, sandbox_id: str) -> Boot:
        sandbox = self._find(sandbox_id)
        if sandbox.record.state != "live":
            await sandbox.let_go(not_running(sandbox_id, sandbox.state))
            await sandbox.take(
                await self._launcher.start(sandbox_id, sandbox.directory, sandbox.record)
            )
        return sandbox.record.boot

    async def pause(self, sandbox_id: str) -> None:
        await self._find(sandbox_id).pause()

    async def resume(self, sandbox_id: str) -> None:
        await self._find(sandbox_id).resume()

    async def stop(self, sandbox_id: str, *, flush: bool) -> None:
        await self._find(sandbox_id).stop(flush=flush)

    async def delete(self, sandbox_id: str) -> None:
        if sandbox := self._sandboxes.pop(sandbox_id, None):
            await sandbox.let_go(not_running(sandbox_id, State.DELETING))
        await _erase(self._place(sandbox_id))

    async def reports(self) -> list[SandboxReport]:
        return [sandbox.report() for sandbox in self._sandboxes.values()]

    async def report(self, sandbox_id: str) -> SandboxReport | None:
        sandbox = self._sandboxes.get(sandbox_id)
        return sandbox.report() if sandbox else None

    async def losses(self) -> AsyncIterator[str]:
        while True:
            yield await self._lost.get()

    async def processes(self, sandbox_id: str) -> GuestProcesses:
        sandbox = self._find(sandbox_id)
        return GuestProcesses(await sandbox.agent(), sandbox.record.user, sandbox.record.env)

    async def files(self, sandbox_id: str) -> GuestFiles:
        sandbox = self._find(sandbox_id)
        return GuestFiles(await sandbox.agent(), sandbox.record.user)

    def _place(self, sandbox_id: str) -> Path:
        return self._directory / check_id("sbx", sandbox_id, "sandbox_id")

    def _find(self, sandbox_id: str) -> HostedSandbox:
        if sandbox := self._sandboxes.get(sandbox_id):
            return sandbox
        raise NotFoundError("this host has no disk for the sandbox", resource="sandbox")

    async def _adopt(self, directory: Path) -> None:
        try:
            if (record := Record.read(directory)) is None:
                await _erase(directory)
                return
            sandbox = HostedSandbox(directory, record, self._surroundings)
            self._sandboxes[sandbox.id] = sandbox
            await sandbox.adopt()
        except (ValidationError, OSError):  # Left as it is: the others must still be served.
            log.exception("could not adopt a sandbox", sandbox=directory.name)


async def _erase(directory: Path) -> None:
    Record.erase(directory)
    if jail := Jail.find(directory):
        await jail.destroy()
    await asyncio.to_thread(files.remove_tree, directory)
