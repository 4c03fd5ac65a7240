"""One sandbox, as the framework's session."""

import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast
from urllib.parse import urlsplit

from agents.sandbox import errors
from agents.sandbox.session import BaseSandboxSession, pty_types
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.snapshot import NoopSnapshot
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

from spacebox import AsyncSandbox, NotFoundError, SpaceboxError
from spacebox.integrations.errors import as_result
from spacebox.integrations.openai_agents import archives
from spacebox.integrations.openai_agents.state import (
    SpaceboxSandboxSessionState,
    find_sandbox,
    sets_network,
)
from spacebox.integrations.openai_agents.terminals import Terminals
from spacebox.integrations.options import SandboxOptions

MAX_EXEC_CHARACTERS = 256 * 1024 * 1024
# How long the framework's own sessions wait for output by default.
_START_SECONDS, _WRITE_SECONDS = 10, 0.25


class SpaceboxSandboxSession(BaseSandboxSession):
    """Commands run as root unless they name a user, since a manifest adds users and groups."""

    state: SpaceboxSandboxSessionState

    def __init__(
        self, state: SpaceboxSandboxSessionState, options: SandboxOptions, keep_seconds: float
    ) -> None:
        self.state = state
        self._options = options
        self._keep_seconds = keep_seconds
        self._sandbox: AsyncSandbox | None = None
        self._terminals = Terminals()

    @property
    def sandbox(self) -> AsyncSandbox:
        if self._sandbox is None:
            raise RuntimeError("the session is not running; use `async with` or `start()`")
        return self._sandbox

    async def running(self) -> bool:
        try:
            return self._sandbox is not None and (await self._sandbox.refresh()).state == "running"
        except NotFoundError:
            return False

    async def start(self) -> None:
        """Delete a sandbox that was made for a failed start, since `async with` would not."""
        found_id = self.state.sandbox_id
        try:
            await super().start()
        except BaseException:
            if self.state.sandbox_id != found_id:
                await self._shutdown_backend()
            raise

    async def _ensure_backend_started(self) -> None:
        self._refuse_mounts()
        box = await find_sandbox(self.state, self._options)
        self._set_start_state_preserved(box is not None)
        if box is None:
            await self._refuse_to_resume_empty()
            box = await AsyncSandbox.create(ephemeral=True, **self._options)
            self.state.workspace_root_ready = False
        self._sandbox, self.state.sandbox_id = box, box.id
        self.state.has_own_network |= sets_network(self._options)

    async def _refuse_to_resume_empty(self) -> None:
        state = self.state
        saves_nothing = not self._keep_seconds and isinstance(state.snapshot, NoopSnapshot)
        had_files = state.checkpoint_id or (state.workspace_root_ready and not saves_nothing)
        if had_files and not await state.snapshot.restorable(dependencies=self.dependencies):
            lost = "snapshot has expired" if state.checkpoint_id else "sandbox left no snapshot"
            message = f"the session's {lost}, and it has no archive here; create another"
            raise errors.WorkspaceStartError(path=self._workspace_root_path(), message=message)

    def _refuse_mounts(self) -> None:
        manifest = self.state.manifest
        if manifest.mount_targets() or any(each.host_path for each in manifest.extra_path_grants):
            message = "spacebox can't mount buckets or host paths; use `volumes` or `datasets`"
            raise errors.MountConfigError(message=message)
        root = PurePosixPath(manifest.root)
        for path in (*(self._options.get("volumes") or ()), *(self._options.get("datasets") or ())):
            if root.is_relative_to(path) or PurePosixPath(path).is_relative_to(root):
                message = f"mount {path} apart from {root}, which the framework may empty on resume"
                raise errors.MountConfigError(message=message)

    async def _prepare_backend_workspace(self) -> None:
        await self.sandbox.files.mkdir(self.state.manifest.root, user="root")

    async def _can_skip_snapshot_restore_on_resume(self, *, is_running: bool) -> bool:
        return is_running  # A sandbox that was found again is never older than the archive.

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    async def _persist_snapshot(self) -> None:
        checkpoint_id = None
        # A snapshot would keep ephemeral files, and would restore copies in place of volumes.
        is_whole = not (self._persist_workspace_skip_relpaths() or self._options.get("volumes"))
        if self._keep_seconds and is_whole:
            try:
                checkpoint_id = (await self.sandbox.checkpoint(expiry=self._keep_seconds)).id
            except SpaceboxError as error:
                if isinstance(self.state.snapshot, NoopSnapshot):
                    raise
                logging.getLogger("spacebox").warning("spacebox: only files are saved: %s", error)
        self.state.checkpoint_id = checkpoint_id
        await super()._persist_snapshot()

    async def _shutdown_backend(self) -> None:
        if self._sandbox:
            await self._sandbox.delete()
            self._sandbox = self.state.sandbox_id = None

    async def persist_workspace(self) -> io.IOBase:
        skipped = self._persist_workspace_skip_relpaths()
        return await archives.pack(self.sandbox, self._workspace_root_path(), skipped)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        await archives.unpack(self.sandbox, self._workspace_root_path(), data)

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        """The base class changes user with sudo, which an image may lack."""
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        return await self._exec_internal(*argv, timeout=timeout, user=user)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None, user: str | User | None = None
    ) -> ExecResult:
        room = MAX_EXEC_CHARACTERS

        def count(text: str) -> None:
            nonlocal room
            if (room := room - len(text)) < 0:
                message = f"the command wrote over {MAX_EXEC_CHARACTERS} characters"
                raise errors.ExecTransportError(command=command, message=message, retryable=False)

        settings = await self._settings(user, timeout)
        with _transport_errors(command):
            try:
                result = await self.sandbox.run(
                    list(map(str, command)), on_stdout=count, on_stderr=count, **settings
                )
            except SpaceboxError as error:
                result = as_result(error)
        if result.reason == "timeout":
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        return ExecResult(
            stdout=result.stdout_bytes, stderr=result.stderr_bytes, exit_code=result.exit_code
        )

    async def _settings(self, user: str | User | None, timeout: float | None) -> dict[str, Any]:
        manifest = self.state.manifest
        env = await manifest.environment.resolve()
        return {"cwd": manifest.root, "env": env, "user": _name(user), "timeout": timeout}

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        start = self.sandbox.terminal if tty else self.sandbox.start
        seconds = _START_SECONDS if yield_time_s is None else yield_time_s
        with _transport_errors(argv):
            try:
                process = await start(argv, **await self._settings(user, timeout))
            except SpaceboxError as error:
                result = as_result(error)
                return pty_types.PtyExecUpdate(None, result.stderr_bytes, result.exit_code, None)
            number = await self._terminals.add(process, tty=tty)
            wait = pty_types.clamp_pty_yield_time_ms(int(seconds * 1000))
            return await self._terminals.poll(number, wait, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        seconds = _WRITE_SECONDS if yield_time_s is None else yield_time_s
        wait = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int(seconds * 1000), input_empty=not chars
        )
        with _transport_errors(["write_stdin"]):
            if chars:
                await self._terminals.write(session_id, chars)
            return await self._terminals.poll(session_id, wait, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        await self._terminals.kill_all()

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        where = (await self._validate_path_access(path)).as_posix()
        with _read_errors(path):
            return io.BytesIO(await self.sandbox.files.read_bytes(where, user=_name(user)))

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        where = (await self._validate_path_access(path)).as_posix()
        with _read_errors(path):
            return await self.sandbox.files.read_bytes(where, length=max_bytes, user="root")

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        where = (await self._validate_path_access(path, for_write=True)).as_posix()
        source = cast(IO[bytes], coerce_write_payload(path=path, data=data).stream)
        try:
            await self.sandbox.files.write(where, source, user=_name(user))
        except SpaceboxError as error:
            raise errors.WorkspaceArchiveWriteError(
                path=path, message=error.message, cause=error, retryable=error.retryable
            ) from error

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        try:
            url = urlsplit((await self.sandbox.ports.open(port)).preview_url)
        except SpaceboxError as error:
            raise errors.ExposedPortUnavailableError(
                port=port,
                exposed_ports=self.state.exposed_ports,
                reason="backend_unavailable",
                cause=error,
            ) from error
        tls = url.scheme == "https"
        return ExposedPortEndpoint(
            host=url.hostname or "", port=url.port or (443 if tls else 80), tls=tls, query=url.query
        )


def _name(user: str | User | None) -> str:
    return user.name if isinstance(user, User) else user or "root"


@contextmanager
def _transport_errors(command: Sequence[str | Path]) -> Iterator[None]:
    try:
        yield
    except SpaceboxError as error:
        raise errors.ExecTransportError(
            command=command, message=error.message, cause=error, retryable=error.retryable
        ) from error


@contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except SpaceboxError as error:
        if error.details.get("errno") == "ENOENT":
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        raise errors.WorkspaceArchiveReadError(
            path=path, context={"detail": error.message}, cause=error, retryable=error.retryable
        ) from error
