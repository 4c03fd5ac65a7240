"""Our hold on a sandbox's VM: the link to its agent, and the task that notices its loss."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from spacebox.config.settings import Settings
from spacebox.model.errors import SpaceboxError
from spacebox.node.agent.client import Agent
from spacebox.node.agent.command_clock import CommandClock
from spacebox.node.agent.link import AgentFaultError
from spacebox.node.sandbox.bring_up import describe_loss, greet, vm_end
from spacebox.runtime.base import Instance
from spacebox.util.tasks import first_completed

log = structlog.get_logger()


class AgentSupervisor:
    def __init__(
        self,
        sandbox_id: str,
        settings: Settings,
        tasks: asyncio.TaskGroup,
        on_loss: Callable[[str], Awaitable[SpaceboxError]],
    ) -> None:
        """`on_loss` is told what happened, and returns the error for those who were waiting."""
        self.instance: Instance | None = None
        self._sandbox_id = sandbox_id
        self._settings = settings
        self._tasks = tasks
        self._on_loss = on_loss
        self._agent: Agent | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._unpaused = asyncio.Event()
        self._pauses = asyncio.Event()  # Set at each pause, and cleared before each greeting.
        self._settled = asyncio.Event()  # The agent can be reached, or is known not to be.
        self._settled.set()
        self._ending = asyncio.Lock()
        self.clock = CommandClock()

    @property
    def paused(self) -> bool:
        return not self._unpaused.is_set()

    def note_paused(self, paused: bool) -> None:
        (self._unpaused.clear if paused else self._unpaused.set)()
        self.clock.set_running(not paused)
        if paused:
            self._pauses.set()
        if self._agent:
            self._agent.link.paused = paused
        elif self._watcher:
            (self._settled.set if paused else self._settled.clear)()

    async def agent(self) -> Agent | None:
        while not self._settled.is_set():
            await self._settled.wait()
        return None if self.paused else self._agent

    def hold(
        self, instance: Instance, agent: Agent | None, *, paused: bool, resync: bool = True
    ) -> None:
        """With no `agent`, it is greeted as soon as the VM runs."""
        self.instance, self._agent = instance, agent
        if agent:
            agent.clock = self.clock
        self._watcher = self._tasks.create_task(self._watch(instance, resync))
        self._settled.set()
        self.note_paused(paused)

    def make_callers_wait(self) -> None:
        """Until the next `hold`, or a `let_go` for good."""
        self._settled.clear()

    async def let_go(self, why: SpaceboxError, *, for_good: bool = True) -> None:
        """Stop watching the VM, and leave it as it is."""
        async with self._ending:
            if watcher := self._watcher:
                watcher.cancel()
                await asyncio.wait([watcher])
            self._disconnect(why)
            (self._settled.set if for_good else self._settled.clear)()

    async def _watch(self, instance: Instance, resync: bool) -> None:
        try:
            await first_completed(self._serve(instance, resync), vm_end(instance))
        except (AgentFaultError, ConnectionError) as error:
            problem = describe_loss(error)
        except Exception:  # One sandbox's surprise must not end the server.
            log.exception("lost the link to a sandbox", sandbox_id=self._sandbox_id)
            problem = "the server lost its link to the VM"
        async with self._ending:
            self._disconnect(await self._on_loss(problem))
            self._settled.set()

    async def _serve(self, instance: Instance, resync: bool) -> None:
        if self._agent is None:
            self._agent = await self._greet(instance, resync)
            self._agent.clock = self.clock
            # It may be a clone, or have been left frozen. What is asked next queues behind this.
            self._agent.renew(self._sandbox_id, self._settings)
            self._agent.link.paused = self.paused
            self._settled.set()
        await self._agent.link.run()

    async def _greet(self, instance: Instance, resync: bool) -> Agent:
        """A guest that is paused meanwhile can't answer, and is greeted again later."""
        settings = self._settings
        while True:
            while self.paused:
                await self._unpaused.wait()
            self._pauses.clear()
            greeting = greet(instance, settings, settings.agent_timeout_seconds, resync=resync)
            outcome: object = await first_completed(greeting, self._pauses.wait())
            if isinstance(outcome, Agent):
                return outcome
            resync = True

    def _disconnect(self, why: SpaceboxError) -> None:
        if self._agent:
            self._agent.link.close(why)
        self.clock.set_running(False)
        self.instance = self._agent = self._watcher = None
