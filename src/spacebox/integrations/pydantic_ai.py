"""A workspace for Pydantic AI: `Agent(..., capabilities=[SpaceboxWorkspace()])`."""

import asyncio
import errno
import math
import os
import posixpath
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, Unpack

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceBackend,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from spacebox import AsyncSandbox, FileInfo, NotFoundError, NotRunningError, SpaceboxError
from spacebox.integrations import resuming
from spacebox.integrations.errors import as_result, os_errors
from spacebox.integrations.options import SandboxOptions, checked, server_of
from spacebox.integrations.output import MAX_CHARACTERS
from spacebox.model.sandbox.files import MAX_LINKS

T = TypeVar("T")

PROVIDER = "spacebox"


@dataclass(init=False)
class SpaceboxWorkspace(AbstractCapability[Any]):
    """Gives each conversation a sandbox. A run with its message history gets the same one."""

    keep_seconds: float
    options: SandboxOptions = field(repr=False)  # They may hold secrets.

    def __init__(
        self, *, keep_seconds: float = resuming.KEEP_SECONDS, **options: Unpack[SandboxOptions]
    ) -> None:
        super().__init__()
        self.keep_seconds, self.options = keep_seconds, options
        self.backend()  # Refuses a bad option now, rather than in the first run.

    def backend(self, ref: WorkspaceRef | None = None) -> "SpaceboxBackend":
        """A backend for a new sandbox, or for the one that `ref` names."""
        return SpaceboxBackend(ref, keep_seconds=self.keep_seconds, **self.options)

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> WorkspaceBackend | None:
        return self.backend(ref) if ref is None or ref.provider == PROVIDER else None


class SpaceboxBackend:
    """A sandbox, which its first use creates, or finds by `ref`.

    It outlasts this program, and is deleted once it has been unused for `keep_seconds` seconds.
    """

    def __init__(
        self,
        ref: WorkspaceRef | None = None,
        *,
        keep_seconds: float = resuming.KEEP_SECONDS,
        **options: Unpack[SandboxOptions],
    ) -> None:
        if ref and ref.provider != PROVIDER:
            raise ValueError(f"the workspace belongs to {ref.provider!r}, not to {PROVIDER!r}")
        self._ref = ref
        self._options = checked(options)
        self._deadline = resuming.deadline(keep_seconds)
        self._opening: asyncio.Task[AsyncSandbox] | None = None
        self._working_dir: str | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def sandbox(self) -> AsyncSandbox:
        """The sandbox itself, for its ports, snapshots and the rest of the SDK."""
        task = self._opening
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self._opening = asyncio.create_task(self._open())
        # Shielded, so that a cancelled caller does not lose the ref of a new sandbox.
        return await asyncio.shield(task)

    async def delete(self) -> None:
        """Delete the sandbox now, rather than at its deadline."""
        if self._opening and not self._opening.done():
            await asyncio.wait([self._opening])
        if self._ref:
            with suppress(NotFoundError):
                await (await self._connect(self._ref)).delete()

    async def working_dir(self) -> str:
        if self._working_dir is None:
            start = await self._on_path(".", lambda box: box.files.stat("."))
            self._working_dir = await self.realpath(start.path)
        return self._working_dir

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=None, shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str | None,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a string needs shell=True, and a list of arguments shell=False")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("timeout must be a positive number of seconds, or None")
        await self._lstat("/")  # This waits for room to wake, since a command can't be repeated.
        box, output = await self.sandbox(), _Output()
        with _unavailable_errors(box):
            try:
                result = await box.run(
                    command,
                    cwd=cwd,
                    env=env,
                    timeout=timeout,
                    on_stdout=partial(output.add, "stdout"),
                    on_stderr=partial(output.add, "stderr"),
                    capture=False,
                )
            except SpaceboxError as error:
                result = as_result(error)
                output.add("stderr", result.stderr)
        if result.reason == "timeout":
            message = f"the command timed out after {timeout} s"
            raise WorkspaceTimeoutError(message, **output.streams())
        return CommandResult(exit_code=result.exit_code, **output.streams())

    async def read_bytes(self, path: str) -> bytes:
        return await self._on_path(path, lambda box: box.files.read_bytes(path))

    async def write_bytes(self, path: str, data: bytes) -> None:
        await self._on_path(path, lambda box: box.files.write(path, data))

    async def make_dir(self, path: str) -> None:
        await self._on_path(path, lambda box: box.files.mkdir(path))

    async def stat(self, path: str) -> FileEntry:
        info = await self._lstat(path)
        if info.file_type == "symlink":
            info = await self._lstat(await self.realpath(path))
        return _entry(path, info)

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return False
        return True

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        entries = []
        for info in await self._on_path(path, lambda box: box.files.list(path)):
            entry = _entry(posixpath.join(path, info.name), info)
            if info.file_type == "symlink":
                with suppress(OSError):  # A link that leads nowhere is listed as itself.
                    entry = await self.stat(entry.path)
            entries.append(entry)
        return entries

    async def remove(self, path: str) -> None:
        if (await self._lstat(path.rstrip("/") or "/")).file_type == "directory":
            real = await self.realpath(path)
            if posixpath.commonpath([real, await self.working_dir()]) == real:
                raise ValueError(f"{path} holds the working directory, so it can't be removed")
        await self._on_path(path, lambda box: box.files.remove(path, recursive=True))

    async def move(self, src: str, dst: str) -> None:
        await self.make_dir(posixpath.dirname(dst))
        await self._on_path(src, lambda box: box.files.rename(src, dst))

    async def realpath(self, path: str) -> str:
        """As `os.path.realpath`. It needs no program in the image."""
        resolved, pending, links = "/", path.split("/"), 0
        while pending:
            step = posixpath.normpath(posixpath.join(resolved, pending.pop(0)))
            target = None
            if step != resolved:
                with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    target = (await self._lstat(step)).symlink_target
            if not target:
                resolved = step
            elif (links := links + 1) > MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                resolved = "/" if posixpath.isabs(target) else resolved
                pending[:0] = target.split("/")
        return resolved

    async def _lstat(self, path: str) -> FileInfo:
        return await self._on_path(path, lambda box: box.files.stat(path))

    async def _on_path(self, path: str, call: Callable[[AsyncSandbox], Awaitable[T]]) -> T:
        box = await self.sandbox()
        with os_errors(path), _unavailable_errors(box):
            return await resuming.when_there_is_room(partial(call, box), self._room_seconds)

    async def _open(self) -> AsyncSandbox:
        if self._ref is None:
            box = await AsyncSandbox.create(auto_lifecycle=self._deadline, **self._options)
            self._ref = WorkspaceRef(provider=PROVIDER, id=box.id)
            return box
        try:
            box = await self._connect(self._ref)
            if box.info.state != "running":
                await resuming.when_there_is_room(box.boot, self._room_seconds)
        except NotFoundError as error:
            message = f"the sandbox {self._ref.id} is gone; pass workspace='new' for another"
            raise WorkspaceUnavailableError(message) from error
        return box

    async def _connect(self, ref: WorkspaceRef) -> AsyncSandbox:
        box = await AsyncSandbox.connect(ref.id, **server_of(self._options))
        if box.id != ref.id:  # A message history may come from a client, who could guess a name.
            raise NotFoundError("a ref must hold a sandbox's id", resource="sandbox")
        return box

    @property
    def _room_seconds(self) -> float | None:
        return self._options.get("wait_for_capacity")


class _Output:
    """A command's output. Past the limit `add` raises, and the SDK then kills the command."""

    def __init__(self) -> None:
        self._chunks: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._room = MAX_CHARACTERS

    def add(self, stream: str, text: str) -> None:
        self._chunks[stream].append(text[: self._room])
        self._room -= len(text)
        if self._room < 0:
            message = f"the command wrote over {MAX_CHARACTERS} characters; send them to a file"
            raise WorkspaceOutputLimitError(message, limit=MAX_CHARACTERS, **self.streams())

    def streams(self) -> dict[str, str]:
        return {stream: "".join(chunks) for stream, chunks in self._chunks.items()}


@contextmanager
def _unavailable_errors(box: AsyncSandbox) -> Iterator[None]:
    try:
        yield
    except SpaceboxError as error:
        if isinstance(error, NotRunningError) or error.details.get("resource") == "sandbox":
            raise WorkspaceUnavailableError(f"{box.id}: {error}") from error
        raise


def _entry(path: str, info: FileInfo) -> FileEntry:
    return FileEntry(
        name=posixpath.basename(path),
        path=path,
        is_dir=info.file_type == "directory",
        size=info.size_bytes if info.file_type == "file" else None,
    )
