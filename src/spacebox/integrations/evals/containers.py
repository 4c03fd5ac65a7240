"""Where a task's commands run. Both frameworks expect what `docker exec` would do."""

import abc
import posixpath
import shlex
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from spacebox.client.commands.process import AsyncProcess
from spacebox.client.sandbox.sandbox import AsyncSandbox
from spacebox.integrations.errors import os_errors
from spacebox.integrations.output import Tail
from spacebox.model.errors import (
    EXIT_CODES,
    InvalidRequestError,
    OperationFailedError,
    SpaceboxError,
)

ROOT = "0"
Stream = Literal["stdout", "stderr"]
OnOutput = Callable[[str, Stream], Awaitable[None]]


class UnknownUserError(LookupError):
    pass


class FileTooLargeError(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Command:
    argv: Sequence[str]
    # Only the last so many characters of each stream are kept.
    output_limit: int
    stdin: str | bytes | None = None
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None
    timeout: float | None = None
    on_output: OnOutput | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    exit_code: int
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False
    # Whether the program could not be started for lack of permission.
    denied: bool = False


class Container(abc.ABC):
    """File methods raise what `open` would, or UnknownUserError. Transfers are made as root."""

    def __init__(self, box: AsyncSandbox) -> None:
        self.box = box

    @abc.abstractmethod
    async def run(self, command: Command) -> Outcome:
        """A command that can't be started has the exit code 126, or 127 if it does not exist."""

    @abc.abstractmethod
    async def read(self, path: str, user: str | None, limit: int) -> bytes:
        """Raises FileTooLargeError past `limit` bytes."""

    @abc.abstractmethod
    async def write(self, path: str, data: bytes, user: str | None) -> None: ...

    @abc.abstractmethod
    async def upload(self, local: Path, path: str) -> None:
        """Copy a file to `path`, or a directory's contents into it."""

    @abc.abstractmethod
    async def download(self, path: str, local: Path) -> None:
        """Copy a file to `local`, or a directory's contents into it."""

    @abc.abstractmethod
    def shell_command(self, user: str | None) -> list[str]:
        """The command line that gives a person a shell here."""


class Native(Container):
    """The sandbox itself, with no Docker engine.

    `workdir` and `user` replace its image's. `main` is the service's own command.
    """

    def __init__(
        self,
        box: AsyncSandbox,
        workdir: str | None = None,
        user: str | None = None,
        main: AsyncProcess | None = None,
    ) -> None:
        super().__init__(box)
        self._workdir = workdir
        self._user = user
        self._main = main

    async def run(self, command: Command) -> Outcome:
        await self._check_main()
        cwd = self._path(command.cwd) if command.cwd else self._workdir
        try:
            return await run(self.box, command, cwd=cwd, user=command.user or self._user)
        except SpaceboxError as error:
            if error.details.get("field") not in ("command[0]", "cwd", "user"):
                raise
            return Outcome(
                exit_code=EXIT_CODES.get(error.details.get("reason", ""), 126),
                stderr=f"{error.message}\n",
                denied=error.code == "forbidden",
            )

    async def read(self, path: str, user: str | None, limit: int) -> bytes:
        with _file_errors(path):
            data = await self.box.files.read_bytes(
                self._path(path), length=limit + 1, user=user or self._user
            )
        if len(data) > limit:
            raise FileTooLargeError(path)
        return data

    async def write(self, path: str, data: bytes, user: str | None) -> None:
        with _file_errors(path):
            await self.box.files.write(self._path(path), data, user=user or self._user)

    async def upload(self, local: Path, path: str) -> None:
        with _file_errors(path):
            await self.box.files.upload(local, self._path(path), user=ROOT)

    async def download(self, path: str, local: Path) -> None:
        with _file_errors(path):
            await self.box.files.download(self._path(path), local, user=ROOT)

    def shell_command(self, user: str | None) -> list[str]:
        user = user or self._user
        return ["spacebox", "shell", *(["--user", user] if user else []), self.box.id]

    async def _check_main(self) -> None:
        """A service that failed, as in its ENTRYPOINT, must not pass for a task left unsolved."""
        if self._main is None:
            return
        info = await self._main.info()
        # A signal is no failure: under Docker it would be PID 1, which commands can't kill.
        if info.reason == "exited" and info.exit_code != 0:
            message = (
                f"the service's command exited with {info.exit_code}: {shlex.join(info.command)}"
            )
            raise OperationFailedError(message)
        if info.ended_at:
            self._main = None

    def _path(self, path: str) -> str:
        return posixpath.join(self._workdir or "", path)


@contextmanager
def _file_errors(path: str) -> Iterator[None]:
    try:
        with os_errors(path):
            yield
    except InvalidRequestError as error:
        if error.details.get("field") == "user":
            raise UnknownUserError(error.message) from None
        raise


async def run(box: AsyncSandbox, command: Command, *, cwd: str | None, user: str | None) -> Outcome:
    """Run a command in the sandbox itself, in bounded memory."""
    tails = {"stdout": Tail(command.output_limit), "stderr": Tail(command.output_limit)}

    async def add(stream: Stream, text: str) -> None:
        tails[stream].add(text)
        if command.on_output:
            await command.on_output(text, stream)

    result = await box.run(
        command.argv,
        stdin=command.stdin,
        env=command.env,
        cwd=cwd,
        user=user,
        timeout=command.timeout or None,
        on_stdout=partial(add, "stdout"),
        on_stderr=partial(add, "stderr"),
        capture=False,
    )
    return Outcome(
        exit_code=result.exit_code,
        stdout=str(tails["stdout"]),
        stderr=str(tails["stderr"]),
        timed_out=result.reason == "timeout",
    )
