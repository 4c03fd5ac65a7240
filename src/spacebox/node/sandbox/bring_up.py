"""Reaching the agent of a VM, and VMs that exist for one job."""

import asyncio
import fcntl
import itertools
import os
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.host.disk import space
from spacebox.model.errors import UnavailableError
from spacebox.model.sandbox.spec import MIB, Shape
from spacebox.node.agent.client import Agent
from spacebox.node.agent.link import AgentFaultError, AgentLink
from spacebox.node.storage import datasets, drives
from spacebox.node.storage.drives import DISK
from spacebox.runtime import drivers
from spacebox.runtime.base import Instance, InstanceError, Runtime
from spacebox.util.tasks import background_task, first_completed, with_timeout

# What a guest may still write once the host's disk is low.
ALLOWANCE_BYTES = 16 * MIB
_RECONNECT_SECONDS = 0.02
_ASKING_SECONDS = 5
# While the disk has room, an instance is asked only at every so many checks.
_CHECK_SECONDS, _CHECKS_PER_QUESTION = 0.1, 50


async def vm_end(instance: Instance) -> NoReturn:
    await instance.wait()
    raise ConnectionResetError


async def has_stopped_itself(instance: Instance) -> bool:
    with suppress(InstanceError, TimeoutError):
        return await with_timeout(instance.is_blocked_on_disk(), _ASKING_SECONDS)
    return False


async def out_of_room(instance: Instance) -> NoReturn:
    """Raises CapacityError once the guest can't go on, or must not, for lack of disk space."""
    disk = instance.directory / DISK
    allowed = space.allocated(disk) + ALLOWANCE_BYTES
    for count in itertools.count(1):
        await asyncio.sleep(_CHECK_SECONDS)
        critical = space.is_critical(disk)
        if critical and (space.allocated(disk) > allowed or not instance.pauses_when_disk_full):
            break
        if (critical or count % _CHECKS_PER_QUESTION == 0) and await has_stopped_itself(instance):
            break
    raise space.disk_full_error("the sandbox's writes")


def describe_loss(error: Exception) -> str:
    return "the VM ended unexpectedly" if isinstance(error, ConnectionError) else str(error)


async def greet(instance: Instance, settings: Settings, seconds: float, *, resync: bool) -> Agent:
    """Wait for the agent's first answer. Raises AgentFaultError or ConnectionError."""

    async def handshake() -> AgentLink:
        while True:
            with suppress(OSError):
                timeout = settings.agent_timeout_seconds
                return await AgentLink.open(instance.connect, timeout, resync=resync)
            await asyncio.sleep(_RECONNECT_SECONDS)

    try:
        async with asyncio.timeout(seconds):
            return Agent(await first_completed(handshake(), vm_end(instance)))
    except TimeoutError:
        raise AgentFaultError(f"the agent did not answer within {seconds:g} s") from None


@asynccontextmanager
async def bringing_up(
    instance: Instance, settings: Settings, seconds: float
) -> AsyncIterator[Agent]:
    """Serve a new instance's link while the body runs. On failure, destroy the instance."""
    agent = None
    try:
        async with background_task(out_of_room(instance)):
            agent = await greet(instance, settings, seconds, resync=False)
            async with background_task(agent.link.run()):
                yield agent
    except BaseException as error:
        if agent:
            agent.link.close(UnavailableError("the VM is gone"))
        await instance.destroy()
        if isinstance(error, AgentFaultError | ConnectionError | InstanceError):
            raise InstanceError(instance.with_console(describe_loss(error))) from error
        raise


@dataclass(frozen=True)
class ScratchGuests:
    """A place for throwaway VMs. Each one's directory is locked for as long as its owner lives."""

    directory: Path
    settings: Settings

    @asynccontextmanager
    async def guest(
        self,
        runtime: Runtime,
        system_images: Mapping[str, Path],
        image: Path,
        shape: Shape,
        seconds: float,
        *,
        for_base: bool = False,
        dataset_drives: bool = False,
    ) -> AsyncIterator[tuple[Instance, Agent]]:
        with ExitStack() as stack:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with files.locked(self.directory / ".lock"):
                place = Path(tempfile.mkdtemp(dir=self.directory))
                _claim(place, stack)
            stack.callback(files.remove_tree, place)
            spec = drives.instance_spec(place, shape, datasets=dataset_drives)
            files.link_or_copy(image, spec.image.file)
            if dataset_drives:
                datasets.lay_out_blanks(place)
            await asyncio.to_thread(runtime.prepare, spec, system_images, None)
            instance = await runtime.boot(spec, for_base=for_base)
            async with bringing_up(instance, self.settings, seconds) as agent:
                yield instance, agent
            agent.link.close(UnavailableError("the VM is gone"))
            await instance.destroy()

    async def sweep(self) -> None:
        """Destroy the VMs of owners that were killed."""
        if not self.directory.is_dir():
            return
        with ExitStack() as stack:
            abandoned = []
            with files.locked(self.directory / ".lock"):
                for place in self.directory.glob("[!.]*"):
                    with suppress(BlockingIOError, FileNotFoundError):
                        _claim(place, stack)
                        abandoned.append(place)
            for place in abandoned:
                await drivers.destroy(place)
                files.remove_tree(place)


def _claim(place: Path, stack: ExitStack) -> None:
    fd = os.open(place, os.O_DIRECTORY)
    stack.callback(os.close, fd)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
