"""What a template runs by itself in a guest that has just booted."""

import asyncio
import itertools
from contextlib import suppress

from spacebox.guest.net import trust_paths
from spacebox.images.templates import Config, Service
from spacebox.model.errors import (
    BuildError,
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    SpaceboxError,
)
from spacebox.model.sandbox.commands import Command
from spacebox.model.templates.builds import SERVICE_ID
from spacebox.node.agent.client import Agent
from spacebox.node.agent.files import GuestFiles
from spacebox.node.agent.interpreter import GuestInterpreter
from spacebox.node.agent.processes import GuestProcesses

_CHECK_SECONDS = 0.25
# With no ready check, this is how long a start command has to fail.
_SETTLE_SECONDS = 1
_TAIL_BYTES = 4000


class _Tail:
    def __init__(self) -> None:
        self._data = b""

    def add(self, data: bytes) -> None:
        self._data = (self._data + data)[-_TAIL_BYTES:]

    def after(self, problem: str, whose: str) -> str:
        text = self._data.decode(errors="replace").strip()
        return f"{problem}\n{whose} ended with:\n{text}" if text else problem


async def start_service(agent: Agent, config: Config) -> GuestProcesses:
    """Returns once the template's service is ready. Raises BuildError."""
    env = trust_paths.ENVIRONMENT | config.env
    processes = GuestProcesses(agent, config.user, env, config.workdir)
    if config.workdir:  # An image may name one that it lacks, and Docker then makes it.
        with suppress(ConflictError, InvalidRequestError):
            await GuestFiles(agent, "0").mkdir(config.workdir, None, None, parents=True)
    if config.service:
        await _start(processes, config.service)
    return processes


async def warm_interpreter(processes: GuestProcesses, config: Config) -> None:
    """Returns once its default kernel is up, with the libraries loaded. Raises BuildError."""
    if config.interpreter:
        try:
            await GuestInterpreter(processes, config.interpreter).warm_up()
        except SpaceboxError as error:
            raise BuildError(f"the code interpreter: {error.message}") from error


async def start_interpreter(agent: Agent, config: Config) -> None:
    """Start the interpreter without waiting. If that fails, the first call reports it."""
    if config.interpreter:
        processes = GuestProcesses(agent, config.user, trust_paths.ENVIRONMENT | config.env)
        with suppress(NotFoundError, ForbiddenError, InvalidRequestError):
            await GuestInterpreter(processes, config.interpreter).start()


async def _start(processes: GuestProcesses, service: Service) -> None:
    checked = _Tail()
    try:
        async with asyncio.timeout(service.ready_timeout_seconds):
            if service.command:
                command = Command(service.command, user=service.user)
                await processes.start(SERVICE_ID, command, linger=False, service=True)
            problem = await _until_ready(processes, service, checked)
    except TimeoutError:
        problem = f"the ready check did not pass within {service.ready_timeout_seconds:g} s"
    except SpaceboxError as error:
        raise BuildError(f"the start command or its ready check: {error.message}") from error
    if problem:
        printed = _Tail()
        with suppress(NotFoundError, TimeoutError):
            async with asyncio.timeout(10):
                await processes.kill(SERVICE_ID)
                await processes.follow(SERVICE_ID, printed.add)
        problem = printed.after(problem, "The start command's output")
        raise BuildError(checked.after(problem, "The ready check's output"))


async def _until_ready(processes: GuestProcesses, service: Service, checked: _Tail) -> str | None:
    for attempt in itertools.count():
        ready = True
        if service.ready_command:
            check = Command(service.ready_command, user=service.user)
            ready = (await processes.run(f"ready-{attempt}", check, checked.add)).code == 0
        else:
            await asyncio.sleep(_SETTLE_SECONDS)
        # One that succeeds may have left a daemon.
        if service.command and (end := (await processes.status(SERVICE_ID)).exit) and end.code:
            return f"the start command ended with code {end.code} ({end.reason})"
        if ready:
            break
        await asyncio.sleep(_CHECK_SECONDS)
    return None
