"""A shell that keeps its state between commands.

Each command is an ordinary process, which restores the state and saves it again (see shell.sh). So
it has its own output, exit code and limits, and no command can hang or end the shell.
"""

import hashlib
import shlex
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from spacebox.client.commands.process import AsyncProcess, Callback
from spacebox.client.files.transfer.sources import DataSource
from spacebox.client.results import Result
from spacebox.model.errors import FailedPreconditionError, InvalidRequestError, NotFoundError
from spacebox.model.sandbox.command_limits import MAX_ARGUMENT_BYTES, Limits

if TYPE_CHECKING:
    from spacebox.client.sandbox.sandbox import AsyncSandbox

MAX_COMMAND_BYTES = MAX_ARGUMENT_BYTES - len("SPACEBOX_COMMAND=")


class AsyncShell:
    """A shell that keeps its directory, variables, functions and aliases between commands.

    It is bash, or `sh` in an image without one. Its state lasts as long as the sandbox's memory,
    so a fork has a copy, under the same name.
    """

    def __init__(self, sandbox: "AsyncSandbox", name: str, user: str | None) -> None:
        self._sandbox = sandbox
        self._user = user
        # In memory, so that variables reach no disk, diff or template.
        key = hashlib.sha256(repr((name, user)).encode()).hexdigest()[:16]
        self._store = f"/dev/shm/.spacebox-shell-{key}"

    async def run(
        self,
        command: str,
        *,
        stdin: DataSource | None = None,
        cwd: str | None = None,
        timeout: float | None = None,
        limits: Limits | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        capture: bool = True,
    ) -> Result:
        """Run a command as `Sandbox.run` does. One that is killed leaves the shell as it was.

        `cwd` is for this command alone, and the shell stays in its directory.
        """
        return await self._sandbox.run(
            _argv(command),
            env=self._env(cwd, saves=True),
            user=self._user,
            stdin=stdin,
            timeout=timeout,
            limits=limits,
            on_stdout=on_stdout,
            on_stderr=on_stderr,
            capture=capture,
        )

    async def start(
        self,
        command: str,
        *,
        stdin: DataSource | bool | None = None,
        cwd: str | None = None,
        timeout: float | None = None,
        limits: Limits | None = None,
        keep_changes: bool = False,
    ) -> AsyncProcess:
        """Start a command in the background, with a copy of the shell's state.

        With `keep_changes`, the state that it leaves becomes the shell's when it ends.
        """
        return await self._sandbox.start(
            _argv(command),
            env=self._env(cwd, saves=keep_changes),
            user=self._user,
            stdin=stdin,
            timeout=timeout,
            limits=limits,
        )

    async def directory(self) -> str:
        """Return the shell's directory, without running a command. In a fresh shell it is "."."""
        with suppress(NotFoundError):
            state = f"{self._store}/state"
            for line in (await self._sandbox.files.read_lines(state, 1, 1, user=self._user)).lines:
                if line.text == "#" or "\ufffd" in line.text:
                    raise FailedPreconditionError(
                        "the name of the shell's directory has a newline, or is not UTF-8; "
                        "cd out of it, or give an absolute path"
                    )
                return line.text.removeprefix("#")
        return "."

    async def reset(self) -> None:
        """Forget the shell's state. What it started in the background runs on."""
        await self._sandbox.files.remove(f"{self._store}/state", user=self._user)

    def _env(self, cwd: str | None, *, saves: bool) -> dict[str, str]:
        settings = {"store": self._store, "cwd": cwd or "", "saves": "yes" if saves else ""}
        assignments = (f"__sb_{name}={shlex.quote(value)}" for name, value in settings.items())
        return {"SPACEBOX_SHELL": "\n".join([*assignments, _script()])}


def _argv(command: str) -> list[str]:
    """The script goes in a variable, so that a list of processes shows just the command."""
    if len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        message = f"a shell's command may have {MAX_COMMAND_BYTES} bytes; put it in a file instead"
        raise InvalidRequestError(message, field="command")
    return ["sh", "-c", 'eval "$SPACEBOX_SHELL"', "sh", command]


@cache
def _script() -> str:
    return files(__package__).joinpath("shell.sh").read_text()
