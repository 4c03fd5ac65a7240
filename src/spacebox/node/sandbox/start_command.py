"""What a template runs by itself in a guest that has just booted."""

import asyncio
import itertools
from contextlib import suppress
from typing import NamedTuple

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

_DAEMON_ID = "daemon"
_CHECK_SECONDS = 0.25
_TAIL_BYTES = 4000
_NOT_RUNNING = (
    "sandboxes will have no service running. If the command is a one-shot tool, --no-start drops "
    "it; a HEALTHCHECK would make this an error. The cause: "
)


class _Watch(NamedTuple):
    """With no ready check, a start command is watched for failure until either time is up."""

    idle_seconds: float
    total_seconds: float


# No create is waiting during a build, so it can watch for longer.
_SHORT_WATCH, _LONG_WATCH = _Watch(1, 1), _Watch(5, 30)


class _Tail:
    def __init__(self) -> None:
        self._data = b""

    def add(self, data: bytes) -> None:
        self._data = (self._data + data)[-_TAIL_BYTES:]

    def after(self, problem: str, whose: str) -> str:
        text = self._data.decode(errors="replace").strip()
        return f"{problem}\n{whose} ended with:\n{text}" if text else problem


async def start_service(
    agent: Agent, config: Config, *, long_watch: bool = False
) -> tuple[GuestProcesses, str | None]:
    """Returns once the template's service is ready, with a warning if an optional one failed.

    Raises BuildError.
    """
    env = trust_paths.ENVIRONMENT | config.env
    processes = GuestProcesses(agent, config.user, env, config.workdir)
    if config.has_saved_directories:
        await agent.call("restore_directories")
    if config.workdir:  # An image may name one that it lacks, and Docker then makes it.
        with suppress(ConflictError, InvalidRequestError):
            await GuestFiles(agent, "0").mkdir(config.workdir, None, None, parents=True)
    watch = _LONG_WATCH if long_watch else _SHORT_WATCH
    if config.daemon:
        await _start(processes, _DAEMON_ID, config.daemon, watch)
    if service := config.service:
        try:
            await _start(processes, SERVICE_ID, service, watch)
        except BuildError as error:
            if service.ready_command or not service.optional:
                raise
            return processes, f"{_NOT_RUNNING}{error.message}"
    return processes, None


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


async def _start(processes: GuestProcesses, name: str, service: Service, watch: _Watch) -> None:
    checked = _Tail()
    try:
        async with asyncio.timeout(service.ready_timeout_seconds):
            if service.command:
                command = Command(service.command, user=service.user)
                await processes.start(name, command, linger=False, service=True)
            problem = await _until_ready(processes, name, service, checked, watch)
    except TimeoutError:
        problem = f"the ready check did not pass within {service.ready_timeout_seconds:g} s"
    except SpaceboxError as error:
        raise BuildError(f"the start command or its ready check: {error.message}") from error
    if problem:
        printed = _Tail()
        with suppress(NotFoundError, TimeoutError):
            async with asyncio.timeout(10):
                await processes.kill(name)
                await processes.follow(name, printed.add)
        problem = printed.after(problem, "The start command's output")
        raise BuildError(checked.after(problem, "The ready check's output"))


async def _until_settled(processes: GuestProcesses, name: str, watch: _Watch) -> None:
    """Return once the start command has ended, or seems to have settled."""
    idle_seconds = watch.idle_seconds
    for _ in range(round(watch.total_seconds / _CHECK_SECONDS)):
        await asyncio.sleep(_CHECK_SECONDS)
        status = await processes.status(name)
        idle_seconds -= 0 if status.busy else _CHECK_SECONDS
        if status.exit or idle_seconds <= 0:
            return


async def _until_ready(
    processes: GuestProcesses, name: str, service: Service, checked: _Tail, watch: _Watch
) -> str | None:
    longest = service.ready_timeout_seconds / 2
    watch = _Watch(min(watch.idle_seconds, longest), min(watch.total_seconds, longest))
    for attempt in itertools.count():
        ready = True
        if service.ready_command:
            check = Command(service.ready_command, user=service.user)
            ready = (await processes.run(f"{name}-{attempt}", check, checked.add)).code == 0
        else:
            await _until_settled(processes, name, watch)
        # One that succeeds may have left a daemon.
        if service.command and (end := (await processes.status(name)).exit) and end.code:
            return f"the start command ended with code {end.code} ({end.reason})"
        if ready:
            break
        await asyncio.sleep(_CHECK_SECONDS)
    return None
