"""One sandbox on this node: the work of each transition in `state_machine.py`."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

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
from spacebox.node.sandbox.state_file import Record
from spacebox.node.sandbox.state_machine import (
    LIVE,
    PAUSED,
    PHASE_FILES,
    TRANSIENT,
    Event,
    Phase,
    StateMachine,
)
from spacebox.node.sandbox.supervisor import AgentSupervisor
from spacebox.node.storage import snapshot_format
from spacebox.node.storage.disk_full import raise_when_disk_full
from spacebox.node.storage.drives import disks_in, instance_spec
from spacebox.runtime import drivers
from spacebox.runtime.base import Drive, Instance, InstanceError, InstanceProcesses, InstanceSpec
from spacebox.util.tasks import first_completed, uninterrupted

log = structlog.get_logger()

T = TypeVar("T")

# If a suspend is refused, control pauses the sandbox instead. Such a pause reports the refusal.
_FALLBACK_PAUSE_SECONDS = 10
# The guest's programs remember what these files hold, so they go wherever its memory goes.
NETWORK_FILES = (SYNTHETIC_IPS, AUTHORITY)


@dataclass(frozen=True)
class NodeContext:
    settings: Settings
    tasks: asyncio.TaskGroup
    # Gets the id of each sandbox whose state changed without a request.
    changed: asyncio.Queue[str]
    network: Network


class HostedSandbox:
    """Control calls its lifecycle methods one at a time. The instance may die at any moment."""

    def __init__(self, directory: Path, record: Record, context: NodeContext) -> None:
        self.id = directory.name
        self.directory = directory
        self._suspended = directory / snapshot_format.SUSPENDED
        self._context = context
        self._machine = StateMachine(directory, record)
        self._supervisor = AgentSupervisor(self.id, context.settings, context.tasks, self._on_loss)
        # The disk guard pauses and resumes too, and must not do so in the middle of a transition.
        self._lock = asyncio.Lock()
        self._pause_reason: str | None = None
        self._suspend_refusal: tuple[float, str | None] = 0, None

    @property
    def record(self) -> Record:
        return self._machine.record

    @property
    def phase(self) -> Phase:
        return self._machine.phase

    @property
    def state(self) -> State:
        return self._machine.state

    @property
    def is_live(self) -> bool:
        return self.phase in LIVE

    @property
    def instance(self) -> Instance:
        if self._supervisor.instance is None:
            raise self._not_running()
        return self._supervisor.instance

    @property
    def spec(self) -> InstanceSpec:
        return instance_spec(self.directory, self.record.shape, self.record.mounts.drives)

    def report(self) -> SandboxReport:
        reason = self.record.failure
        if self.state is State.PAUSED:
            is_waiting = self._machine.after(Event.FINISH) is Phase.WAITING_FOR_DISK
            reason = PAUSED_FOR_DISK_SPACE if is_waiting else self._pause_reason
        return SandboxReport(self.id, self.state, reason)

    async def agent(self) -> Agent:
        """Return its agent, after any capture or reconnection that is under way."""
        agent = await self._supervisor.agent()
        if agent is None or self.state is not State.RUNNING:
            raise self._not_running()
        return agent

    async def attach(self, instance: Instance, agent: Agent, record: Record) -> None:
        """Take an instance that the launcher has booted, or started from a base snapshot."""
        try:
            await self._machine.commit(Event.BOOT, record)
        except BaseException as error:
            await agent.link.close(UnavailableError("the VM is gone"))
            if isinstance(error, OSError):
                await self.free_instance()
            raise
        self._supervisor.attach(instance, agent, paused=False)

    async def adopt(self) -> None:
        """Take over from an earlier server, which may have been killed during a transition."""
        instance = self.record.driver.adopt(self.directory)
        if not self.is_live:
            if drivers.find(self.directory):
                await self.free_instance()
        elif instance is None or instance.predates_host_boot:
            await self._end(Event.STOP)
        else:
            try:
                if self.phase in TRANSIENT:
                    await self._return_to_steady_state(instance)
                    self._apply(Event.FINISH)
                elif not await instance.is_paused():
                    self._apply(Event.RESUME)
                elif self.phase is Phase.RUNNING:
                    is_blocked = await instance.is_blocked_on_disk()
                    self._apply(Event.DISK_FULL if is_blocked else Event.PAUSE)
            except InstanceError:
                await self._end(Event.FAIL, "the VM ended while no server was running")
                return
            self._supervisor.attach(instance, None, paused=self.phase in PAUSED)
            self._context.network.adopt(self.directory, instance.network_namespace)

    async def detach(self, reason: SpaceboxError) -> None:
        """Stop supervising the instance, and leave it as it is. Open requests raise `reason`."""
        await self._supervisor.detach(reason)

    async def pause(self) -> None:
        async with self._lock:
            if self.phase not in PAUSED:
                with suppress(CapacityError):  # Then it is paused already.
                    await self._ask(Agent.drain)
                await self.instance.pause()
            self._apply(Event.PAUSE)
            when, why = self._suspend_refusal
            self._pause_reason = why if time.monotonic() - when < _FALLBACK_PAUSE_SECONDS else None

    async def resume(self) -> None:
        async with self._lock:
            await self._resume()

    async def pause_for_disk(self) -> None:
        async with self._lock:
            if self.phase is Phase.RUNNING:
                await self._pause_for_disk()

    async def resume_after_disk_full(self) -> None:
        async with self._lock:
            if self.phase is Phase.WAITING_FOR_DISK:
                await self._resume()
                log.info("sandbox resumed, since the disk has room", sandbox_id=self.id)

    async def stop(self, *, flush: bool, reason: str | None = None) -> None:
        """Raises CapacityError, and leaves it paused, if the disk has no room for the flush."""
        if flush:
            try:
                settings = self._context.settings
                # All of its memory may be waiting to be written.
                writing = self.record.shape.memory_mib / settings.disk_mib_per_second
                timeout = settings.agent_timeout_seconds + writing
                async with asyncio.timeout(timeout), self._lock:
                    if self.phase in PAUSED:
                        await self._resume()
                    await self._ask(Agent.shut_down)
                    self._machine.record = self.record.model_copy(update={"flushed": True})
            except CapacityError as error:
                message = f"{error.message}. To stop it and lose what it has not written, kill it"
                raise CapacityError(message, **error.details) from None
            except (SpaceboxError, TimeoutError):
                pass  # A guest that won't flush still stops; its journal keeps the disk whole.
        await self.detach(not_running(self.id, State.STOPPED))
        await self._end(Event.STOP, reason)

    async def suspend(self) -> None:
        """Save its memory and end its instance.

        Writing `sandbox.json` is the commit. If anything fails before that, the instance runs on.
        """
        if self.phase is Phase.SUSPENDED:
            return
        await links.check_savable(self.directory, self.record)
        files.remove_tree(folder := self._suspended)
        try:
            space.check(folder, 0, "the sandbox's memory")
            folder.mkdir()
            async with self.captured(folder) as (saved, resync):
                for name in disks_in(self.directory):
                    files.link_or_copy(self.directory / name, folder / name)
                manifest = await asyncio.to_thread(self._seal, folder, saved, resync)
                await self._machine.commit(Event.SUSPEND, manifest.record)
        except (OSError, SpaceboxError) as error:
            if isinstance(error, CapacityError):
                self._suspend_refusal = time.monotonic(), f"it can't be suspended: {error.message}"
            await asyncio.to_thread(files.remove_tree, folder)
            with suppress(OSError):  # The commit may have failed only at its last sync.
                await self._machine.save()
            raise
        await self.free_instance()

    async def wake(self, instance: Instance, *, resync: bool) -> None:
        """Run a paused instance into which the launcher has loaded the saved memory.

        The record is written first, because the saved memory is stale once the guest has run.
        """
        boot = replace(self.record.boot, boot_mode="snapshot", kernel=instance.kernel_release)
        with self._supervisor.holding_callers():
            try:
                await self._machine.commit(
                    Event.WAKE, self.record.model_copy(update={"boot": boot})
                )
            except (OSError, SpaceboxError):
                await self.free_instance()
                raise
            with suppress(InstanceError):  # The supervisor finds out if it has died.
                await instance.resume()
            self._supervisor.attach(instance, None, paused=False, resync=resync)
        try:
            with suppress(CapacityError):  # It is awake, and waits for disk space.
                async with self._lock:
                    await self._ask(Agent.wait_for_identity)
        except SpaceboxError as error:
            raise InstanceError(
                f"the guest did not wake: {await self._undo_wake(error)}"
            ) from error
        finally:
            if self.is_live:
                self._apply(Event.FINISH)
        # Freeing the blocks is slow. It happens when we close the files, after the caller has gone.
        held = ExitStack()
        try:
            for path in self._suspended.iterdir():
                held.enter_context(path.open("rb"))
            await asyncio.to_thread(files.remove_tree, self._suspended)
        finally:
            self._context.tasks.create_task(asyncio.to_thread(held.close))

    async def grow(self, drive: str, size: int) -> None:
        """Extend the filesystem of a drive whose file now has this size."""
        seconds = self._context.settings.boot_timeout_seconds
        try:
            async with asyncio.timeout(seconds), self._lock:
                await self.instance.grow(self.spec, Drive(drive, self.directory / drive, True))
                await self._ask(lambda agent: agent.call("grow", drive=drive, size=size))
        except TimeoutError:
            raise InstanceError(f"the guest did not grow its disk within {seconds:g} s") from None

    async def update_record(self, **changes: Any) -> None:
        """For fields that say nothing of its phase."""
        self._machine.record = self.record.model_copy(update=changes)
        await self._machine.save()

    async def install(self, record: Record) -> None:
        """Take the record of a snapshot whose files have just been put in its directory."""
        event = Event.INSTALL_MEMORY if record.state == "suspended" else Event.STOP
        await self._machine.commit(event, record)

    @asynccontextmanager
    async def captured(self, folder: Path) -> AsyncIterator[tuple[list[str], bool]]:
        """Save the guest's memory in `folder`, and keep the instance paused while the body runs.

        Yields the saved files, and whether the agent's stream will need a resync. Commands are
        saved frozen, so that none runs in a clone before it has fresh randomness and the time.
        """
        async with self._lock:
            instance, was_paused, resync = self.instance, self.phase in PAUSED, True
            self._apply(Event.CAPTURE)
            with self._supervisor.holding_callers():
                try:
                    resync = not await self._freeze(was_paused=was_paused)
                    await instance.pause()
                    yield await instance.checkpoint(self.record.shape, folder), resync
                finally:
                    if self.is_live:
                        with suppress(InstanceError):  # The supervisor finds out if it has died.
                            await self._return_to_steady_state(instance)
                        self._apply(Event.FINISH)
                        paused = self.phase in PAUSED
                        self._supervisor.attach(instance, None, paused=paused, resync=resync)

    async def wait_until_thawed(self) -> None:
        """A capture freezes the guest's commands. Call this before leaving it with no server."""
        if self.phase is Phase.RUNNING:
            with suppress(SpaceboxError, TimeoutError):
                async with asyncio.timeout(self._context.settings.agent_timeout_seconds):
                    await self._ask(Agent.wait_for_identity)

    async def free_instance(self) -> InstanceProcesses | None:
        """Destroy whatever instance is in its directory, and return it."""
        ended = await drivers.destroy(self.directory)
        await self._context.network.detach(self.id)
        self._remove(*self.record.layout.scratch, *PHASE_FILES)
        return ended

    def _apply(self, event: Event) -> None:
        self._machine.apply(event)
        self._supervisor.set_paused(self.phase in PAUSED)

    def _not_running(self) -> SpaceboxError:
        return not_running(self.id, self.state, self.report().failure)

    async def _ask(self, request: Callable[[Agent], Awaitable[T]]) -> T:
        """Wait for the guest. If the disk fills meanwhile, pause it and raise CapacityError."""

        async def ask() -> T:
            if (agent := await self._supervisor.connection()) is None:
                raise self._not_running()
            return await request(agent)

        instance = self.instance
        try:
            return await first_completed(ask(), raise_when_disk_full(instance))
        except CapacityError:
            await self._pause_for_disk()
            raise

    async def _pause_for_disk(self) -> None:
        instance = self.instance
        self._apply(Event.DISK_FULL)  # First, so that the next server knows why it is paused.
        await instance.pause()
        log.warning("sandbox paused", sandbox_id=self.id, why=PAUSED_FOR_DISK_SPACE)
        self._context.changed.put_nowait(self.id)

    async def _resume(self) -> None:
        instance, was_waiting = self.instance, self.phase is Phase.WAITING_FOR_DISK
        # Its owner may wake it early to delete files, but not so often that others are paused.
        needs_space = was_waiting or not instance.pauses_when_disk_full
        if needs_space and space.is_critical(self.directory, times=2):
            raise space.disk_full_error("the sandbox's writes")
        await instance.resume()
        self._apply(Event.RESUME)
        if was_waiting:
            self._context.changed.put_nowait(self.id)
        await self._ask(Agent.set_clock)

    async def _freeze(self, *, was_paused: bool) -> bool:
        """Have the guest freeze its commands, and detach. Returns whether it confirmed."""
        try:
            if was_paused:
                await self.instance.resume()
            seconds = self._context.settings.agent_timeout_seconds / 2
            return await self._ask(partial(Agent.freeze, seconds=seconds))
        finally:
            await uninterrupted(self.detach(LinkResetError()))

    async def _return_to_steady_state(self, instance: Instance) -> None:
        if self._machine.after(Event.FINISH) in PAUSED:
            await instance.pause()
        else:
            await instance.resume()

    def _seal(self, folder: Path, saved: list[str], resync: bool) -> snapshot_format.Manifest:
        manifest = snapshot_format.seal(folder, self.record, saved, resync=resync)
        for name in NETWORK_FILES:
            with suppress(FileNotFoundError):
                files.sync(self.directory / name)
        return manifest

    async def _undo_wake(self, error: SpaceboxError) -> str:
        """Suspend it again if the guest never wrote to its disk. Returns what went wrong."""
        await self.detach(error)
        if self.is_live:
            await self._end(Event.FAIL, error.message, keep_memory=True)
        problem = self.record.failure or error.message
        with suppress(SpaceboxError):
            manifest = snapshot_format.Manifest.read(self._suspended)
            await asyncio.to_thread(manifest.verify, self._suspended)
            await self._machine.commit(Event.INSTALL_MEMORY, self.record)
        return problem

    async def _on_loss(self, problem: str) -> SpaceboxError:
        log.warning("sandbox failed", sandbox_id=self.id, why=problem)
        is_waking = self.phase is Phase.WAKING  # Then `_undo_wake` may still use its memory.
        try:
            await self._end(Event.FAIL, problem, keep_memory=is_waking)
        except OSError:
            log.exception("could not record a failure", sandbox_id=self.id)
        self._context.changed.put_nowait(self.id)
        return self._not_running()

    async def _end(
        self, event: Event, reason: str | None = None, *, keep_memory: bool = False
    ) -> None:
        """Stop or fail: free the instance, drop its memory and keep its disk."""
        self._supervisor.clock.forget_starts()
        self._machine.apply(event, reason)
        ended = await self.free_instance()
        if ended and reason and event is Event.FAIL:
            self._machine.apply(event, ended.with_console(reason))
        for name in disks_in(self.directory):
            await asyncio.to_thread(files.sync, self.directory / name)
        await self._machine.save()
        if not keep_memory:
            self._remove(*self.record.layout.shared)
            await asyncio.to_thread(files.remove_tree, self._suspended)

    def _remove(self, *names: str) -> None:
        for name in names:
            files.unlink(self.directory / name)
