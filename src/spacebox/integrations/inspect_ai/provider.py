"""Gives each sample a sandbox, and each of its services an Inspect environment."""

import asyncio
import errno
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from spacebox.client.sandbox.sandbox import AsyncSandbox
from spacebox.integrations.evals.containers import (
    Command,
    Container,
    FileTooLargeError,
    UnknownUserError,
)
from spacebox.integrations.evals.environment import Environment, Launcher
from spacebox.integrations.evals.templates import Templates
from spacebox.integrations.inspect_ai.config import SpaceboxConfig, plan
from spacebox.model.errors import (
    InvalidRequestError,
    NotFoundError,
    NotRunningError,
    OperationFailedError,
    UnavailableError,
)

_LABEL = {"framework": "inspect"}


@dataclass
class _Run:
    templates: Templates = field(default_factory=Templates)
    # Those that no sample has cleaned up, by their sandbox's id.
    environments: dict[str, Environment] = field(default_factory=dict)


# Inspect has one run at a time in a process, and calls `task_cleanup` when all its tasks are over.
_run = _Run()


@sandboxenv(name="spacebox")
class SpaceboxSandbox(SandboxEnvironment):
    def __init__(self, container: Container) -> None:
        super().__init__()
        self._container = container

    @property
    def box(self) -> AsyncSandbox:
        """The sample's sandbox, which all its services share."""
        return self._container.box

    @classmethod
    def config_files(cls) -> list[str]:
        compose = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]
        return [*compose, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SpaceboxConfig:
        return SpaceboxConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        planned = await asyncio.to_thread(plan, config, metadata)
        default = planned.default_service
        names = {"task": task_name, "sample": metadata.get("__sample_id__", "")}
        launcher = Launcher(
            options=planned.options,
            templates=_run.templates,
            labels=_LABEL | {key: str(name)[:200] for key, name in names.items()},
            allow=planned.allow,
        )
        if planned.project:
            environment = await launcher.from_project(planned.project)
        else:
            environment = await launcher.from_template(planned.template, default)
        if default not in environment.containers:
            await environment.delete()
            raise OperationFailedError(f"the service {default} has exited; give it a `command`")
        _run.environments[environment.box.id] = environment
        in_order = dict.fromkeys([default, *environment.containers])
        return {name: cls(environment.containers[name]) for name in in_order}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        sandbox_id = next(iter(environments.values())).as_type(cls).box.id
        await _run.environments[sandbox_id].delete()
        del _run.environments[sandbox_id]

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        global _run
        ended, _run = _run, _Run()
        for environment in ended.environments.values():
            if cleanup:
                await environment.delete()
            else:
                print(await environment.keep())

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        found = [each.id for each in await AsyncSandbox.list(metadata=_LABEL)]
        if id and id not in found:
            raise InvalidRequestError(f"Inspect has no sandbox {id}; `spacebox ls` lists them all")
        for sandbox_id in [id] if id else found:
            await (await AsyncSandbox.connect(sandbox_id)).delete()
            print(f"Deleted {sandbox_id}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _refuse_null_bytes(*cmd, cwd or "", *(env or {}).values())
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        command = Command(
            argv=cmd,
            stdin=input,
            cwd=cwd,
            env=env or {},
            user=user,
            timeout=timeout,
            output_limit=limit,
        )
        with _inspects_errors():
            outcome = await self._container.run(command)
        if outcome.timed_out:
            raise SandboxTimeoutError(
                f"Command timed out after {timeout} seconds",
                truncated_output=outcome.stdout + outcome.stderr or None,
                reason="command",
            )
        if outcome.denied:
            raise PermissionError(errno.EACCES, outcome.stderr.strip())
        return ExecResult(
            success=outcome.exit_code == 0,
            returncode=outcome.exit_code,
            stdout=outcome.stdout,
            stderr=outcome.stderr,
        )

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        _refuse_null_bytes(file)
        data = contents.encode() if isinstance(contents, str) else contents
        with _inspects_errors():
            await self._container.write(file, data, user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        _refuse_null_bytes(file)
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _inspects_errors():
            data = await self._container.read(file, user, limit)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = shlex.join(self._container.shell_command(user))
        return SandboxConnection(type="spacebox", command=command)

    def default_polling_interval(self) -> float:
        return 0.5


def _refuse_null_bytes(*texts: str) -> None:
    """Inspect shows the model this error, in these words. Any other would end the sample."""
    if any("\0" in text for text in texts):
        raise ValueError("embedded null byte")


@contextmanager
def _inspects_errors() -> Iterator[None]:
    try:
        yield
    except FileTooLargeError:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
        raise OutputLimitExceededError(limit_str=limit, truncated_output=None) from None
    except UnknownUserError as error:
        raise SandboxUserUnsupportedError(str(error)) from None
    except (NotFoundError, NotRunningError, UnavailableError) as error:
        raise SandboxUnavailableError(error.message) from error
