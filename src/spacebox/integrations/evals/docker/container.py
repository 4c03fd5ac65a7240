"""A service's container, reached through the sandbox's `docker` command."""

import errno
import os
import posixpath
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import anyio

from spacebox.client.results import Result
from spacebox.client.sandbox.sandbox import AsyncSandbox
from spacebox.integrations.evals import containers
from spacebox.integrations.evals.containers import (
    ROOT,
    Command,
    Container,
    FileTooLargeError,
    Outcome,
    UnknownUserError,
)
from spacebox.model.errors import ConflictError, NotRunningError, SpaceboxError
from spacebox.model.sandbox.command_limits import Limits

# A process outlives the `docker exec` that started it. This variable finds it and its children.
_MARK = "SPACEBOX_EXEC"
_KILL_MARKED = """
while pids=$(grep -lsxzF "$1" /proc/[0-9]*/environ | cut -d/ -f3); [ -n "$pids" ]; do
    kill -KILL $pids
done
"""
# These may run as root, so they must not use a PATH that the task's user can write to.
_PINNED = "export PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C; "
_READ = 'exec cat -- "$1"'
_MAKE_PARENT = 'mkdir -p -- "${1%/*}/"'
_WRITE = _MAKE_PARENT + ' && exec tee -- "$1" > /dev/null'
_FILE_ERRORS = {
    "no such file or directory": errno.ENOENT,
    "could not find the file": errno.ENOENT,
    "permission denied": errno.EACCES,
    "is a directory": errno.EISDIR,
    "not a directory": errno.ENOTDIR,
    "read-only file system": errno.EROFS,
    "no space left on device": errno.ENOSPC,
}
_FILE_SECONDS = 600
_ERROR_BYTES = 8192
_NOT_STARTED = "OCI runtime exec failed"


class DockerContainer(Container):
    def __init__(self, box: AsyncSandbox, container_id: str, workdir: str) -> None:
        super().__init__(box)
        self._id = container_id
        self._workdir = workdir or "/"

    async def run(self, command: Command) -> Outcome:
        mark = f"{_MARK}={uuid.uuid4().hex}"
        flags = [f"--env={name}={value}" for name, value in command.env.items()]
        flags += [f"--env={mark}", f"--workdir={self._path(command.cwd or '.')}"]
        flags += [] if command.stdin is None else ["--interactive"]
        argv = [*self._exec(command.user, *flags), *command.argv]
        has_ended = False
        try:
            outer = replace(command, argv=argv, env={})
            outcome = await containers.run(self.box, outer, cwd=None, user=ROOT)
            has_ended = not outcome.timed_out
        finally:
            if not has_ended:
                with anyio.CancelScope(shield=True), suppress(SpaceboxError):
                    await self.box.run(
                        ["sh", "-c", _KILL_MARKED, "sh", mark], user=ROOT, timeout=60
                    )
        if outcome.exit_code != 0:
            self._check_running(outcome.stderr)
        if outcome.exit_code in (126, 127) and outcome.stdout.startswith(_NOT_STARTED):
            said = outcome.stdout
            is_missing = 'exec: "' in said and ("not found" in said or "no such file" in said)
            return Outcome(
                exit_code=127 if is_missing else 126,
                stderr=said,
                denied="permission denied" in said,
            )
        return outcome

    async def read(self, path: str, user: str | None, limit: int) -> bytes:
        result = await self.box.run(
            self._script(_READ, path, user),
            user=ROOT,
            timeout=_FILE_SECONDS,
            limits=Limits(output_bytes=limit + _ERROR_BYTES),
        )
        if result.reason == "output_limit" or len(self._checked(result, path).stdout_bytes) > limit:
            raise FileTooLargeError(path)
        return result.stdout_bytes

    async def write(self, path: str, data: bytes, user: str | None) -> None:
        argv = self._script(_WRITE, path, user)
        self._checked(await self.box.run(argv, stdin=data, user=ROOT, timeout=_FILE_SECONDS), path)

    async def upload(self, local: Path, path: str) -> None:
        target = self._path(path)
        async with self._staging() as staging:
            source = f"{staging}/{'.' if local.is_dir() else local.name}"
            await self.box.files.upload(local, posixpath.normpath(source), user=ROOT)
            copy = ["docker", "cp", source, f"{self._id}:{target}"]
            result = await self.box.run(copy, user=ROOT)
            if result.exit_code != 0:  # It does not make parents.
                self._checked(
                    await self.box.run(self._script(_MAKE_PARENT, path, ROOT), user=ROOT), path
                )
                result = await self.box.run(copy, user=ROOT)
            self._checked(result, path)

    async def download(self, path: str, local: Path) -> None:
        async with self._staging() as staging:
            argv = ["docker", "cp", "--follow-link", f"{self._id}:{self._path(path)}", staging]
            self._checked(await self.box.run(argv, user=ROOT), path)
            await self.box.files.download(staging, local, user=ROOT)

    def shell_command(self, user: str | None) -> list[str]:
        shell = ["sh", "-c", "command -v bash > /dev/null && exec bash -l; exec sh -l"]
        return ["spacebox", "exec", "-t", self.box.id, "--", *self._exec(user, "-it"), *shell]

    async def stop(self) -> None:
        (await self.box.run(["docker", "stop", self._id], user=ROOT)).check()

    def _exec(self, user: str | None, *flags: str) -> list[str]:
        return ["docker", "exec", *([f"--user={user}"] if user else []), *flags, self._id]

    def _script(self, script: str, path: str, user: str | None) -> list[str]:
        shell = ["/bin/sh", "-c", _PINNED + script, "sh", self._path(path)]
        return [*self._exec(user, "--interactive", "--workdir=/"), *shell]

    def _path(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._workdir, path))

    @asynccontextmanager
    async def _staging(self) -> AsyncIterator[str]:
        path = f"/var/tmp/transfer-{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            with suppress(SpaceboxError):
                await self.box.files.remove(path, recursive=True, user=ROOT)

    def _check_running(self, stderr: str) -> None:
        if stderr.lower().startswith(f"error response from daemon: container {self._id} is "):
            raise NotRunningError("the service's container is not running", state="stopped")

    def _checked(self, result: Result, path: str) -> Result:
        if result.exit_code == 0:
            return result
        if result.reason == "timeout":
            raise TimeoutError(f"{path} was not copied within {_FILE_SECONDS} s")
        self._check_running(result.stderr)
        said = (result.stderr or result.stdout[:_ERROR_BYTES]).strip()
        if "unable to find user" in said:
            raise UnknownUserError(said)
        for words, number in _FILE_ERRORS.items():
            if words in said.replace(self._path(path), "").lower() and _NOT_STARTED not in said:
                raise OSError(number, os.strerror(number), path)
        raise ConflictError(f"{path} could not be copied: {said}")
