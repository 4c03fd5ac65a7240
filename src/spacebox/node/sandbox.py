"""One sandbox on this host, and the task that watches its VM."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import structlog

from spacebox.host import files
from spacebox.host.jail import Jail
from spacebox.host.processes import boot_id
from spacebox.model.errors import SpaceboxError, UnavailableError
from spacebox.model.lifecycle import State, not_running
from spacebox.model.settings import Settings
from spacebox.model.tasks import first
from spacebox.model.values import SandboxReport
from spacebox.node.agent import Agent
from spacebox.node.guest import describe_loss, greet, vm_end
from spacebox.node.launcher import Launched
from spacebox.node.link import AgentFaultError
from spacebox.node.network import Network
from spacebox.node.record import Record
from spacebox.vmm import drivers, launch
from spacebox.vmm.runtime import DEVICES, DISK, MEMORY, Machine, VmError

log = structlog.get_logger()


@dataclass(frozen=True)
class Surroundings:
    settings: Settings
    tasks: asyncio.TaskGroup
    # Gets the id of a sandbox whose state changed unasked.
    changed: asyncio.Queue[str]
    network: Network


class HostedSandbox:
    """Its lifecycle methods are called one at a time; the VM may still die at any moment."""

    def __init__(self, directory: Path, record: Record, surroundings: Surroundings) -> None:
        self.id = directory.name
        self.directory = directory
        self.record = record
        self._surroundings = surroundings
        self._machine: Machine | None = None
        self._agent: Agent | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._unpaused = asyncio.Event()
        self._reachable = asyncio.Event()  # Or known never to be.
        self._ending = asyncio.Lock()
        self._pausing = asyncio.Lock()
        self._paused_because: str | None = None

    @property
    def state(self) -> State:
        if self.record.state != "live":
            return State(self.record.state)
        return State.RUNNING if self._unpaused.is_set() else State.PAUSED

    @property
    def _why(self) -> str | None:
        return self._paused_because if self.state is State.PAUSED else self.record.failure

    def report(self) -> SandboxReport:
        return SandboxReport(self.id, self.state, self._why)

    async def agent(self) -> Agent:
        if self.state is State.RUNNING:
            await self._reachable.wait()
        if self.state is not State.RUNNING or self._agent is None:
            raise not_running(self.id, self.state, self._why)
        return self._agent

    async def take(self, launched: Launched) -> None:
        try:
            await asyncio.to_thread(launched.record.write, self.directory)
        except OSError:
            launched.agent.link.close(UnavailableError("the VM is gone"))
            await launched.machine.jail.destroy()
            raise
        self.record = launched.record
        self._watch(launched.machine, launched.agent, paused=False)

    async def adopt(self) -> None:
        """Take over from an earlier server."""
        jail = Jail.find(self.directory)
        if self.record.state != "live":
            if jail:  # A stop or a start was cut off.
                await jail.destroy()
        elif jail is None or jail.monitor.boot != boot_id():
            await self._end("stopped")  # The host has rebooted.
        else:
            machine = drivers.adopt(self.record.boot.runtime, jail)
            try:
                self._watch(machine, None, paused=await machine.is_paused())
                self._surroundings.network.adopt(self.directory, jail)
            except VmError:
                await self._end("failed", "the VM ended while no server was running")

    async def pause(self, because: str | None = None) -> None:
        """`because` explains a pause that nobody asked for."""
        async with self._pausing:
            if self.state is State.PAUSED:
                return
            agent = await self.agent()
            await self._live_machine().pause()
            agent.link.paused, self._paused_because = True, because
            self._unpaused.clear()
        if because:
            log.warning("sandbox paused", sandbox=self.id, why=because)
            self._surroundings.changed.put_nowait(self.id)

    async def resume(self) -> None:
        async with self._pausing:
            await self._live_machine().resume()
            self._unpaused.set()
            agent = await self.agent()
            agent.link.paused = False
            await agent.set_clock()

    async def stop(self, *, flush: bool) -> None:
        if flush:
            # A guest that won't flush is stopped all the same; its journal keeps the disk whole.
            with suppress(SpaceboxError, TimeoutError):
                async with asyncio.timeout(self._surroundings.settings.agent_timeout_seconds):
                    if self.state is State.PAUSED:
                        await self.resume()
                    await (await self.agent()).shut_down()
        await self.let_go(not_running(self.id, State.STOPPED))
        await self._end("stopped")

    async def let_go(self, why: SpaceboxError) -> None:
        """Stop watching the VM, and leave it as it is."""
        async with self._ending:
            if watcher := self._watcher:
                watcher.cancel()
                await asyncio.wait([watcher])
            self._disconnect(why)

    def _live_machine(self) -> Machine:
        if self._machine is None:
            raise not_running(self.id, self.state, self._why)
        return self._machine

    def _watch(self, machine: Machine, agent: Agent | None, *, paused: bool) -> None:
        self._machine, self._agent = machine, agent
        self._reachable.clear()
        self._unpaused.clear()
        if not paused:
            self._unpaused.set()
        self._watcher = self._surroundings.tasks.create_task(self._watch_until_lost(machine))

    async def _watch_until_lost(self, machine: Machine) -> None:
        try:
            await first(self._serve(machine), vm_end(machine))
        except (AgentFaultError, ConnectionError) as error:
            problem = describe_loss(error)
        except Exception:  # One sandbox's surprise must not end the server.
            log.exception("lost the link to a sandbox", sandbox=self.id)
            problem = "the server lost its link to the VM"
        async with self._ending:
            log.warning("sandbox failed", sandbox=self.id, why=problem)
            try:
                await self._end("failed", problem)
            except OSError:
                log.exception("could not record a failure", sandbox=self.id)
            self._disconnect(not_running(self.id, State.FAILED, self.record.failure))
            self._surroundings.changed.put_nowait(self.id)

    async def _serve(self, machine: Machine) -> None:
        if self._agent is None:
            settings = self._surroundings.settings
            await self._unpaused.wait()
            seconds = settings.agent_timeout_seconds
            self._agent = await greet(machine, settings, seconds, resync=True)
        self._reachable.set()
        await self._agent.link.run()

    def _disconnect(self, why: SpaceboxError) -> None:
        if self._agent:
            self._agent.link.close(why)
        self._machine = self._agent = self._watcher = None
        self._reachable.set()

    async def _end(self, state: Literal["stopped", "failed"], problem: str | None = None) -> None:
        """Free the VM and keep the disk."""
        self.record = self.record.model_copy(update={"state": state, "failure": problem})
        jail = Jail.find(self.directory)
        if jail:
            await jail.destroy()
        await self._surroundings.network.unplug(self.id)
        if jail and problem:
            failure = launch.with_console(problem, jail)
            self.record = self.record.model_copy(update={"failure": failure})
        for name in (MEMORY, DEVICES):
            (self.directory / name).unlink(missing_ok=True)
        await asyncio.to_thread(files.sync, self.directory / DISK)
        await asyncio.to_thread(self.record.write, self.directory)
