"""One sandbox on this host, through the states of its life."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import structlog

from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.host.disk import space
from spacebox.model.errors import CapacityError, LinkResetError, SpaceboxError, UnavailableError
from spacebox.model.sandbox.lifecycle import PAUSED_FOR_DISK_SPACE, State, not_running
from spacebox.model.sandbox.spec import SandboxReport
from spacebox.node.agent.client import Agent
from spacebox.node.integrity import links
from spacebox.node.network.manager import SYNTHETIC_IPS, Network
from spacebox.node.network.trust import AUTHORITY
from spacebox.node.sandbox.bring_up import out_of_room
from spacebox.node.sandbox.launcher import Launched
from spacebox.node.sandbox.state_file import Record
from spacebox.node.sandbox.supervisor import AgentSupervisor
from spacebox.node.storage import snapshot_format
from spacebox.node.storage.drives import DISK
from spacebox.runtime import drivers
from spacebox.runtime.base import Instance, InstanceError, InstanceProcesses
from spacebox.util.tasks import first_completed

log = structlog.get_logger()

T = TypeVar("T")

# While we have a VM in the other state for our own ends, one of these files says which is its own.
SHOULD_RUN, SHOULD_PAUSE = "should-run", "should-pause"
# These tell the next server whether a VM that was paused for room is to resume by itself.
_WAITS_FOR_ROOM, _STAYS_PAUSED = "waits-for-room", "stays-paused"
# A pause that comes this soon after a refused suspend stands in for it.
_STAND_IN_SECONDS = 10
# The guest's programs remember these, so they go wherever its memory goes.
NETWORK_FILES = (SYNTHETIC_IPS, AUTHORITY)


@dataclass(frozen=True)
class NodeContext:
    settings: Settings
    tasks: asyncio.TaskGroup
    # Gets the id of a sandbox whose state changed unasked.
    changed: asyncio.Queue[str]
    network: Network


class HostedSandbox:
    """Its lifecycle methods are called one at a time; the VM may still die at any moment."""

    def __init__(self, directory: Path, record: Record, context: NodeContext) -> None:
        self.id = directory.name
        self.directory = directory
        self.record = record
        self._context = context
        self._tether = AgentSupervisor(self.id, context.settings, context.tasks, self._on_loss)
        self._pausing = asyncio.Lock()
        self._noting = asyncio.Lock()
        self.waits_for_room = False
        self._paused_because: str | None = None
        self._refused_suspend: tuple[float, str] | None = None
        self._waking = False

    @property
    def state(self) -> State:
        if self.record.state != "live":
            return State(self.record.state)
        return State.PAUSED if self._tether.paused else State.RUNNING

    @property
    def instance(self) -> Instance:
        if self._tether.instance is None:
            raise not_running(self.id, self.state, self._why)
        return self._tether.instance

    @property
    def _why(self) -> str | None:
        if self.state is not State.PAUSED:
            return self.record.failure
        return PAUSED_FOR_DISK_SPACE if self.waits_for_room else self._paused_because

    def report(self) -> SandboxReport:
        return SandboxReport(self.id, self.state, self._why)

    async def agent(self) -> Agent:
        agent = await self._tether.agent()
        if agent is None or self.state is not State.RUNNING:
            raise not_running(self.id, self.state, self._why)
        return agent

    async def note(self, record: Record) -> None:
        """Even if we are cancelled meanwhile, what we believe is what was written."""
        # Writing the present record again must not bring it back, if the VM is lost meanwhile.
        is_new = record is not self.record
        async with self._noting:
            writing = asyncio.ensure_future(asyncio.to_thread(record.write, self.directory))
            try:
                await asyncio.shield(writing)
            finally:
                await asyncio.wait([writing])
                if writing.exception() is None and is_new:
                    self.record = record

    async def take(self, launched: Launched) -> None:
        try:
            await self.note(launched.record)
        except OSError:
            launched.agent.link.close(UnavailableError("the VM is gone"))
            await self._free_vm()
            raise
        if launched.certificates:  # Only now, or the time that it carries would be stale.
            launched.agent.introduce(self.id, launched.certificates, self._context.settings)
        self._tether.hold(launched.instance, launched.agent, paused=False)

    async def adopt(self) -> None:
        """Take over from an earlier server."""
        instance = self.record.driver.adopt(self.directory)
        if self.record.state != "live":
            if drivers.find(self.directory):  # A stop, a start, a suspend or a wake was cut off.
                await self._free_vm()
        elif instance is None or instance.predates_host_boot:
            await self._end("stopped")  # The host has rebooted.
        else:
            try:
                waits = (self.directory / _WAITS_FOR_ROOM).exists() or (
                    not (self.directory / _STAYS_PAUSED).exists()
                    and await instance.is_blocked_on_disk()
                )
                await self._put_back(instance, resync=True)
                self.waits_for_room = waits and self._tether.paused
                if not self._tether.paused:
                    self._stop_waiting()
                self._context.network.adopt(self.directory, instance.network_namespace)
            except InstanceError:
                await self._end("failed", "the VM ended while no server was running")

    async def pause(self) -> None:
        async with self._pausing:
            if self.state is not State.PAUSED:
                with suppress(CapacityError):  # Then it is paused already.
                    await self._while_it_has_room(lambda: self._ask(Agent.drain))
                await self.instance.pause()
                self._tether.note_paused(True)
            self._stop_waiting()
            with suppress(OSError):
                (self.directory / _STAYS_PAUSED).touch()
            when, why = self._refused_suspend or (0, None)
            self._paused_because = why if time.monotonic() - when < _STAND_IN_SECONDS else None

    async def resume(self) -> None:
        async with self._pausing:
            await self._resume()

    async def pause_for_room(self) -> None:
        async with self._pausing:
            if self.state is State.RUNNING and not self._waking:
                await self._pause_for_room()

    async def resume_with_room(self) -> None:
        async with self._pausing:
            if self.waits_for_room:
                await self._resume()
                log.info("sandbox resumed, since the disk has room", sandbox_id=self.id)

    async def stop(self, *, flush: bool) -> None:
        """Raises CapacityError, and leaves it paused, if the disk has no room for the flush."""
        if flush:
            try:
                async with (
                    asyncio.timeout(self._context.settings.agent_timeout_seconds),
                    self._pausing,
                ):
                    if self.state is State.PAUSED:
                        await self._resume()
                    await self._while_it_has_room(lambda: self._ask(Agent.shut_down))
            except CapacityError as error:
                message = f"{error.message}. To stop it and lose what it has not written, kill it"
                raise CapacityError(message, **error.details) from None
            except (SpaceboxError, TimeoutError):
                pass  # A guest that won't flush still stops; its journal keeps the disk whole.
        await self.let_go(not_running(self.id, State.STOPPED))
        await self._end("stopped")

    async def suspend(self) -> None:
        """The record is what commits it. If anything before that fails, the VM carries on."""
        if self.state is State.SUSPENDED:
            return
        await links.check_savable(self.directory, self.record)
        files.remove_tree(folder := self.directory / snapshot_format.SUSPENDED)
        try:
            space.check(folder, 0, "the sandbox's memory")
            folder.mkdir()
            async with self.captured(folder) as (saved, resync):
                files.link_or_copy(self.directory / DISK, folder / DISK)
                checksums = await asyncio.to_thread(self._seal, folder, saved, resync)
                changes = {"state": "suspended", "checksums": checksums}
                await self.note(self.record.model_copy(update=changes))
        except (OSError, SpaceboxError) as error:
            if isinstance(error, CapacityError):
                self._refused_suspend = time.monotonic(), f"it can't be suspended: {error.message}"
            await asyncio.to_thread(files.remove_tree, folder)
            with suppress(OSError):  # The commit may have failed only at its last sync.
                await self.note(self.record)
            raise
        await self.let_go(not_running(self.id, State.SUSPENDED))
        await self._free_vm()

    async def wake(self, instance: Instance, *, resync: bool) -> None:
        """`instance` holds our saved memory, and has not run. Once it has, that memory is stale."""
        try:
            await self._context.network.attach(self.directory, instance.network_namespace)
            (self.directory / SHOULD_RUN).touch()
            self._tether.make_callers_wait()
            boot = replace(self.record.boot, boot_mode="snapshot")
            await self.note(self.record.model_copy(update={"state": "live", "boot": boot}))
        except (OSError, SpaceboxError):
            await self.let_go(not_running(self.id, State.SUSPENDED))
            await self._free_vm()
            raise
        await self._put_back(instance, resync=resync, whatever_happens=True)
        self._waking = True
        try:
            with suppress(CapacityError):  # It is awake, and waits for room.
                await self._while_it_has_room(lambda: self._ask(Agent.renewed))
        except SpaceboxError as error:
            await self.let_go(error)
            await self._end("failed", self.record.failure or error.message)
            await self._back_to_sleep()
            raise InstanceError(
                f"the guest did not wake: {self.record.failure or error.message}"
            ) from error
        finally:
            self._waking = False
        # Freeing the blocks is slow. It happens when we close the files, after the caller has gone.
        folder, held = self.directory / snapshot_format.SUSPENDED, ExitStack()
        try:
            for path in folder.iterdir():
                held.enter_context(path.open("rb"))
            await asyncio.to_thread(files.remove_tree, folder)
        finally:
            self._context.tasks.create_task(asyncio.to_thread(held.close))

    async def _back_to_sleep(self) -> None:
        """The saved memory is still good if the VM never wrote to its disk."""
        folder = self.directory / snapshot_format.SUSPENDED
        with suppress(SpaceboxError):
            await asyncio.to_thread(snapshot_format.Manifest.read(folder).verify, folder)
            await self.note(self.record.model_copy(update={"state": "suspended", "failure": None}))

    @asynccontextmanager
    async def captured(self, folder: Path) -> AsyncIterator[tuple[list[str], bool]]:
        """Store the VM's memory in `folder`, and keep the VM still while the body runs.

        Yields the saved files, and whether the agent's stream will need a resync. Commands are
        stored frozen, so that none runs in a clone before it has fresh randomness and the time.
        """
        async with self._pausing:
            instance, was_paused, resync = self.instance, self._tether.paused, True
            (self.directory / (SHOULD_PAUSE if was_paused else SHOULD_RUN)).touch()
            try:
                if was_paused:
                    await instance.resume()
                    self._tether.note_paused(False)
                agent = await self._while_it_has_room(self.agent)
                self._tether.make_callers_wait()
                seconds = self._context.settings.agent_timeout_seconds / 2
                resync = not await self._while_it_has_room(lambda: agent.freeze(seconds))
                await self._tether.let_go(LinkResetError(), for_good=False)
                await instance.pause()
                yield await instance.checkpoint(self.record.shape, folder), resync
            finally:
                if self.record.state == "live":
                    await self._tether.let_go(LinkResetError(), for_good=False)
                    await self._put_back(instance, resync=resync, whatever_happens=True)
                elif self.record.state != "suspended":
                    await self.let_go(not_running(self.id, self.state, self._why))

    async def wait_until_thawed(self) -> None:
        """A capture freezes the guest's commands. Call this before leaving it with no server."""
        if self.state is State.RUNNING:
            with suppress(SpaceboxError, TimeoutError):
                async with asyncio.timeout(self._context.settings.agent_timeout_seconds):
                    await self._while_it_has_room(lambda: self._ask(Agent.renewed))

    async def let_go(self, why: SpaceboxError) -> None:
        await self._tether.let_go(why)

    async def _ask(self, request: Callable[[Agent], Awaitable[None]]) -> None:
        await request(await self.agent())

    async def _while_it_has_room(self, wait: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Wait for the guest. If it runs out of room, pause it and raise CapacityError."""
        if (instance := self._tether.instance) is None:
            return await wait()
        try:
            return await first_completed(wait(), out_of_room(instance))
        except CapacityError:
            await self._pause_for_room()
            raise

    async def _pause_for_room(self) -> None:
        instance = self.instance
        is_ours = not (self.directory / SHOULD_PAUSE).exists()
        with suppress(OSError):  # Without the file, a restart only leaves it paused.
            self._remove(SHOULD_RUN)
            if is_ours:
                (self.directory / _WAITS_FOR_ROOM).touch()
        await instance.pause()
        self.waits_for_room |= is_ours
        self._tether.note_paused(True)
        log.warning("sandbox paused", sandbox_id=self.id, why=PAUSED_FOR_DISK_SPACE)
        self._context.changed.put_nowait(self.id)

    async def _resume(self) -> None:
        instance, waited = self.instance, self.waits_for_room
        # Its owner may wake it early to delete files, but not so often that others are paused.
        if (waited or not instance.pauses_when_disk_full) and space.is_critical(
            self.directory, times=2
        ):
            raise space.disk_full_error("the sandbox's writes")
        await instance.resume()
        self._tether.note_paused(False)
        self._stop_waiting()
        if waited:
            self._context.changed.put_nowait(self.id)
        await self._while_it_has_room(lambda: self._ask(Agent.set_clock))

    def _stop_waiting(self) -> None:
        self.waits_for_room, self._paused_because = False, None
        with suppress(OSError):
            self._remove(_WAITS_FOR_ROOM, _STAYS_PAUSED)

    async def _put_back(
        self, instance: Instance, *, resync: bool, whatever_happens: bool = False
    ) -> None:
        """Hold the VM, in the state that it should be in."""
        paused = False
        # If it has died, the tether finds that out.
        with suppress(*[InstanceError] if whatever_happens else []):
            if (self.directory / SHOULD_RUN).exists():
                await instance.resume()
            elif paused := (self.directory / SHOULD_PAUSE).exists():
                await instance.pause()
            else:
                paused = await instance.is_paused()
        self._tether.hold(instance, None, paused=paused, resync=resync)
        self._remove(SHOULD_RUN, SHOULD_PAUSE)

    def _seal(self, folder: Path, saved: list[str], resync: bool) -> dict[str, str]:
        manifest = snapshot_format.seal(folder, self.record, saved, resync=resync)
        for name in NETWORK_FILES:
            with suppress(FileNotFoundError):
                files.sync(self.directory / name)
        return manifest.record.checksums

    async def _on_loss(self, problem: str) -> SpaceboxError:
        log.warning("sandbox failed", sandbox_id=self.id, why=problem)
        try:
            await self._end("failed", problem)
        except OSError:
            log.exception("could not record a failure", sandbox_id=self.id)
        self._context.changed.put_nowait(self.id)
        return not_running(self.id, State.FAILED, self.record.failure)

    async def _end(self, state: Literal["stopped", "failed"], problem: str | None = None) -> None:
        """Free the VM, drop its memory and keep its disk."""
        self._tether.clock.forget_starts()
        self.record = self.record.model_copy(update={"state": state, "failure": problem})
        if (ended := await self._free_vm()) and problem:
            failure = ended.with_console(problem)
            self.record = self.record.model_copy(update={"failure": failure})
        await asyncio.to_thread(files.sync, self.directory / DISK)
        await self.note(self.record)
        if not self._waking:
            self._remove(*self.record.layout.shared)
            await asyncio.to_thread(files.remove_tree, self.directory / snapshot_format.SUSPENDED)

    async def _free_vm(self) -> InstanceProcesses | None:
        ended = await drivers.destroy(self.directory)
        await self._context.network.detach(self.id)
        self._remove(*self.record.layout.scratch, SHOULD_RUN, SHOULD_PAUSE)
        self._stop_waiting()
        return ended

    def _remove(self, *names: str) -> None:
        for name in names:
            files.unlink(self.directory / name)
