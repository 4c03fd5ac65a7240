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

_DAEMON_ID = "daemon"
_CHECK_SECONDS = 0.25
# With no ready check, a start command is watched until it has been idle for the first of these
# seconds, or has run for the second. A build can afford to be patient.
_WATCH_SECONDS, _PATIENT_WATCH_SECONDS = (1, 1), (5, 30)
_TAIL_BYTES = 4000
_NOT_RUNNING = (
    "sandboxes will have no service running. If the command is a one-shot tool, --no-start drops "
    "it; a HEALTHCHECK would make this an error. The cause: "
)


class _Tail:
    def __init__(self) -> None:
        self._data = b""

    def add(self, data: bytes) -> None:
        self._data = (self._data + data)[-_TAIL_BYTES:]

    def after(self, problem: str, whose: str) -> str:
        text = self._data.decode(errors="replace").strip()
        return f"{problem}\n{whose} ended with:\n{text}" if text else problem


async def start_service(
    agent: Agent, config: Config, *, patient: bool = False
) -> tuple[GuestProcesses, str | None]:
    """Returns once the template's service is ready, with a warning if it failed and may.

    Raises BuildError.
    """
    env = trust_paths.ENVIRONMENT | config.env
    processes = GuestProcesses(agent, config.user, env, config.workdir)
    if config.has_saved_directories:
        await agent.call("restore_directories")
    if config.workdir:  # An image may name one that it lacks, and Docker then makes it.
        with suppress(ConflictError, InvalidRequestError):
            await GuestFiles(agent, "0").mkdir(config.workdir, None, None, parents=True)
    watch = _PATIENT_WATCH_SECONDS if patient else _WATCH_SECONDS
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


async def _start(
    processes: GuestProcesses, name: str, service: Service, watch: tuple[int, int]
) -> None:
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


async def _watch(
    processes: GuestProcesses, name: str, idle_seconds: float, most_seconds: float
) -> None:
    """Return once the start command has ended, or seems to have settled."""
    for _ in range(round(most_seconds / _CHECK_SECONDS)):
        await asyncio.sleep(_CHECK_SECONDS)
        status = await processes.status(name)
        idle_seconds -= 0 if status.busy else _CHECK_SECONDS
        if status.exit or idle_seconds <= 0:
            return


async def _until_ready(
    processes: GuestProcesses, name: str, service: Service, checked: _Tail, watch: tuple[int, int]
) -> str | None:
    longest = service.ready_timeout_seconds / 2
    for attempt in itertools.count():
        ready = True
        if service.ready_command:
            check = Command(service.ready_command, user=service.user)
            ready = (await processes.run(f"{name}-{attempt}", check, checked.add)).code == 0
        else:
            await _watch(processes, name, min(watch[0], longest), min(watch[1], longest))
        # One that succeeds may have left a daemon.
        if service.command and (end := (await processes.status(name)).exit) and end.code:
            return f"the start command ended with code {end.code} ({end.reason})"
        if ready:
            break
        await asyncio.sleep(_CHECK_SECONDS)
    return None
