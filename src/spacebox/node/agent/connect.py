"""Connects to the agent of an instance."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

from spacebox.config.settings import Settings
from spacebox.model.errors import UnavailableError
from spacebox.node.agent.client import Agent
from spacebox.node.agent.link import AgentFaultError, AgentLink
from spacebox.node.storage.disk_full import raise_when_disk_full
from spacebox.runtime.base import Instance, InstanceError
from spacebox.util.tasks import background_task, first_completed

_RECONNECT_SECONDS = 0.02


async def raise_at_end(instance: Instance) -> NoReturn:
    await instance.wait()
    raise ConnectionResetError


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
            link = await first_completed(handshake(), raise_at_end(instance))
    except TimeoutError:
        raise AgentFaultError(f"the agent did not answer within {seconds:g} s") from None
    link.start()
    return Agent(link)


@asynccontextmanager
async def first_connection(
    instance: Instance, settings: Settings, seconds: float
) -> AsyncIterator[Agent]:
    """Connect to a new instance, and destroy it if the link or the body fails."""
    agent = None
    try:
        async with background_task(raise_when_disk_full(instance)):
            agent = await greet(instance, settings, seconds, resync=False)
            async with background_task(agent.link.wait_for_failure()):
                yield agent
    except BaseException as error:
        if agent:
            await agent.link.close(UnavailableError("the VM is gone"))
        await instance.destroy()
        if isinstance(error, AgentFaultError | ConnectionError | InstanceError):
            raise InstanceError(instance.with_console(describe_loss(error))) from error
        raise
