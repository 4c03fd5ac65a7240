"""Throwaway instances, for trial boots, base snapshots and builds."""

import asyncio
import fcntl
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.model.errors import UnavailableError
from spacebox.model.sandbox.spec import Shape
from spacebox.node.agent import connect
from spacebox.node.agent.client import Agent
from spacebox.node.storage import drives
from spacebox.runtime import drivers
from spacebox.runtime.base import Instance, Runtime


@dataclass(frozen=True)
class ScratchGuests:
    """Each instance's directory stays locked for as long as the process that made it lives."""

    directory: Path
    settings: Settings

    @asynccontextmanager
    async def guest(
        self,
        runtime: Runtime,
        system: Path,
        image: Path,
        shape: Shape,
        seconds: float,
        *,
        for_base: bool = False,
        extra_drives: drives.ExtraDrives = (),
        sources: drives.Sources | None = None,
        disk: Path | None = None,
    ) -> AsyncIterator[tuple[Instance, Agent]]:
        """It gets a copy of `disk`, or else an empty one."""
        with ExitStack() as stack:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with files.locked(self.directory / ".lock"):
                place = Path(tempfile.mkdtemp(dir=self.directory))
                _lock(place, stack)
            stack.callback(files.remove_tree, place)
            spec = drives.instance_spec(place, shape, extra_drives)
            files.link_or_copy(image, spec.image.file)
            await asyncio.to_thread(drives.lay_out, spec, sources or {}, for_base=for_base)
            await asyncio.to_thread(runtime.prepare, spec, system, None)
            if disk:
                files.unlink(spec.disk.file)
                await asyncio.to_thread(files.copy_sparse, disk, spec.disk.file)
            instance = await runtime.boot(spec, for_base=for_base)
            async with connect.first_connection(instance, self.settings, seconds) as agent:
                yield instance, agent
            await agent.link.close(UnavailableError("the VM is gone"))
            await instance.destroy()

    async def sweep(self) -> None:
        """Destroy the instances of processes that were killed."""
        if not self.directory.is_dir():
            return
        with ExitStack() as stack:
            abandoned = []
            with files.locked(self.directory / ".lock"):
                for place in self.directory.glob("[!.]*"):
                    with suppress(BlockingIOError, FileNotFoundError):
                        _lock(place, stack)
                        abandoned.append(place)
            for place in abandoned:
                await drivers.destroy(place)
                files.remove_tree(place)


def _lock(place: Path, stack: ExitStack) -> None:
    fd = os.open(place, os.O_DIRECTORY)
    stack.callback(os.close, fd)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
