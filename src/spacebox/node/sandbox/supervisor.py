"""Keeps a sandbox's agent connected, and notices when its instance is lost."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import structlog

from spacebox.config.settings import Settings
from spacebox.model.errors import SpaceboxError
from spacebox.node.agent import connect
from spacebox.node.agent.client import Agent
from spacebox.node.agent.command_clock import CommandClock
from spacebox.node.agent.link import AgentFaultError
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
        """`on_loss` is told what happened, and returns the error for the open requests."""
        self.instance: Instance | None = None
        self.clock = CommandClock()
        self._sandbox_id = sandbox_id
        self._settings = settings
        self._tasks = tasks
        self._on_loss = on_loss
        self._agent: Agent | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._paused = self._holding = False
        self._changed = asyncio.Event()
        # A detach waits for a loss that is being recorded, rather than cancel it halfway.
        self._ending = asyncio.Lock()

    def attach(
        self, instance: Instance, agent: Agent | None, *, paused: bool, resync: bool = True
    ) -> None:
        """Begin to supervise. With no `agent`, connect to it as soon as the instance runs."""
        self.instance, self._agent = instance, agent
        self._watcher = self._tasks.create_task(self._watch(instance, resync))
        if agent:
            agent.clock = self.clock
        self.set_paused(paused)

    async def detach(self, reason: SpaceboxError) -> None:
        async with self._ending:
            if watcher := self._watcher:
                watcher.cancel()
                await asyncio.wait([watcher])
            await self._disconnect(reason)

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self.clock.set_running(not paused)
        if self._agent:
            self._agent.link.paused = paused
        self._notify()

    @contextmanager
    def holding_callers(self) -> Iterator[None]:
        """Make `agent` wait, so that callers don't notice a short time without a connection."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
            self._notify()

    async def agent(self) -> Agent | None:
        """Return the agent for a caller's use, or None if it is paused or detached."""
        await self._until(lambda: not self._holding and not self._is_connecting())
        return None if self._paused else self._agent

    async def connection(self) -> Agent | None:
        """Like `agent`, but for the sandbox's own use, so it is never held."""
        await self._until(lambda: not self._is_connecting())
        return None if self._paused else self._agent

    def _is_connecting(self) -> bool:
        return bool(self.instance and not self._agent and not self._paused)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def _watch(self, instance: Instance, resync: bool) -> None:
        try:
            await first_completed(self._serve(instance, resync), connect.raise_at_end(instance))
        except (AgentFaultError, ConnectionError) as error:
            problem = connect.describe_loss(error)
        except Exception:  # A bug that one sandbox meets must not end the server.
            log.exception("lost the link to a sandbox", sandbox_id=self._sandbox_id)
            problem = "the server lost its link to the VM"
        async with self._ending:
            await self._disconnect(await self._on_loss(problem))

    async def _serve(self, instance: Instance, resync: bool) -> None:
        while self._agent is None:
            await self._until(lambda: not self._paused)
            # A guest that is paused meanwhile can't answer, so we try again after it resumes.
            await first_completed(
                self._reconnect(instance, resync), self._until(lambda: self._paused)
            )
            resync = True
        await self._agent.link.wait_for_failure()

    async def _reconnect(self, instance: Instance, resync: bool) -> None:
        settings = self._settings
        agent = await connect.greet(
            instance, settings, settings.agent_timeout_seconds, resync=resync
        )
        self._agent, agent.clock, agent.link.paused = agent, self.clock, self._paused
        # It may be a clone, or have been left frozen. Later requests queue behind this one.
        agent.set_identity(self._sandbox_id, settings)
        self._notify()

    async def _disconnect(self, reason: SpaceboxError) -> None:
        if self._agent:
            await self._agent.link.close(reason)
        self.clock.set_running(False)
        self.instance = self._agent = self._watcher = None
        self._notify()
