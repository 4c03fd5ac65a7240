"""A sandbox."""

import builtins
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Literal, Self

from spacebox.client import policies
from spacebox.client.api import Api, Backoff, check_operation, segment
from spacebox.client.files import AsyncFiles
from spacebox.client.io import AsyncIo, Background, Io
from spacebox.client.network import AsyncNetwork
from spacebox.client.policies import Destinations, PolicySource, Secrets
from spacebox.client.process import AsyncProcess, Callback, deferred_process, start_process
from spacebox.client.results import Result, SandboxInfo, sandbox_info
from spacebox.client.sources import Source
from spacebox.model.errors import InvalidRequestError, NotFoundError, SpaceboxError


class AsyncSandbox:
    """A microVM. Get one from `create` or `connect`; leaving its `with` block deletes it.

    `url` and `token` default to SPACE_API_URL and SPACE_API_TOKEN. With no URL, the server of
    this user's spacebox home is used, and started if need be.
    """

    _io: ClassVar[Io] = AsyncIo()

    def __init__(self, api: Api, info: SandboxInfo) -> None:
        self.id = info.id
        self.info = info
        self._api = api
        self._path = f"/sandboxes/{info.id}"
        self.files = AsyncFiles(api, self._path)
        self.network = AsyncNetwork(api, self._path)
        self._hold: Background | None = None
        self._awaiting_hold = True

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    @classmethod
    async def create(
        cls,
        template: str = "seed",
        *,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        metadata: Mapping[str, str | int | bool] | None = None,
        vcpu: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        require_isolation: Literal["hardware"] | None = None,
        ephemeral: bool = False,
        allow: Destinations = (),
        deny: Destinations = (),
        secrets: Secrets | None = None,
        network_policy: PolicySource | None = None,
        url: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Create a sandbox, and wait until it runs.

        An `ephemeral` one is deleted a few seconds after this program ends, however it ends.

        It reaches only what `allow` lists. `secrets` maps "NAME@HOST" to a value or a Credential:
        the guest gets a placeholder in NAME, which the gateway replaces in requests to HOST.
        `network_policy` is a whole policy, or the path of a file with one, to which those add.
        """
        api = Api(cls._io, url, token)
        body: dict[str, Any] = {
            "template": template,
            "name": name,
            "env": dict(env or {}),
            "metadata": dict(metadata or {}),
            "resources": {"vcpu": vcpu, "memory_mib": memory_mib, "disk_mib": disk_mib},
            "require_isolation": require_isolation,
            "ephemeral": ephemeral,
        }
        if allow or deny or secrets or network_policy:
            body["network_policy"] = await policies.build(api, network_policy, allow, deny, secrets)
        accepted = await api.operate("POST", "/sandboxes", body)
        try:
            sandbox = cls(api, _outcome(accepted))
        except SpaceboxError:
            with suppress(SpaceboxError):  # The caller gets no handle with which to delete it.
                await api.operate("DELETE", f"/sandboxes/{accepted['sandbox_id']}")
            raise
        if ephemeral:
            sandbox._hold = hold = api.io.spawn(sandbox._keep_held())
            while sandbox._awaiting_hold:  # Our caller may not let its event loop run for a while.
                await hold.join(0.002)
        return sandbox

    @classmethod
    async def connect(
        cls, sandbox_id: str, *, url: str | None = None, token: str | None = None
    ) -> Self:
        """Get an existing sandbox, in whatever state it is."""
        api = Api(cls._io, url, token)
        path = f"/sandboxes/{segment(sandbox_id)}"
        return cls(api, sandbox_info(await api.call("GET", path)))

    @classmethod
    async def list(
        cls, *, url: str | None = None, token: str | None = None
    ) -> builtins.list[SandboxInfo]:
        """All of the organization's sandboxes, the newest first."""
        return [sandbox_info(each) for each in await Api(cls._io, url, token).all("/sandboxes")]

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: Source | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        capture: bool = True,
    ) -> Result:
        """Run a command to its end. A string is run by `sh -c`; a list is run as it is.

        A command that fails, or passes its `timeout` in seconds, is a result and not an error:
        see `Result.check`. If this call is interrupted, the command is killed.
        """
        body = _command(command, env, cwd, user, timeout)
        if stdin is None:
            process = deferred_process(self._api, self._path, body)
        else:
            process = await start_process(self._api, self._path, body, stdin)
        process.lossless = True
        try:
            return await process.wait(on_stdout=on_stdout, on_stderr=on_stderr, capture=capture)
        except BaseException:
            await process._abandon()
            raise

    async def start(
        self,
        command: str | Sequence[str],
        *,
        stdin: Source | bool | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
    ) -> AsyncProcess:
        """Start a command in the background. With `stdin=True`, write its input yourself."""
        body = _command(command, env, cwd, user, timeout)
        return await start_process(self._api, self._path, body, stdin)

    async def process(self, process_id: str) -> AsyncProcess:
        """A command that was started earlier, by anyone. Its output is read from the start."""
        process = AsyncProcess(self._api, self._path, process_id)
        process._written = (await self._api.call("GET", process._path))["stdin_bytes"]
        return process

    async def refresh(self) -> SandboxInfo:
        """Read `info` again from the server."""
        self.info = sandbox_info(await self._api.call("GET", self._path))
        return self.info

    async def pause(self) -> None:
        """Freeze the VM. It keeps its memory, and uses no CPU."""
        await self._act("pause")

    async def wake(self) -> None:
        """Resume a paused sandbox, or boot a stopped one from its disk."""
        await self._act("wake")

    async def delete(self) -> None:
        """Destroy the VM and its disk. It is no error if that has happened already."""
        with suppress(NotFoundError):
            check_operation(await self._api.operate("DELETE", self._path))
        if hold := self._hold:
            self._hold = None
            hold.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.delete()

    async def _act(self, verb: str) -> None:
        self.info = _outcome(await self._api.operate("POST", f"{self._path}:{verb}"))

    async def _keep_held(self) -> None:
        backoff = Backoff(self._api)
        try:
            while True:
                try:
                    async with self._api.open("GET", f"{self._path}/hold", events=True) as pieces:
                        async for _ in pieces:
                            self._awaiting_hold = False
                            backoff.reset()
                    return
                except SpaceboxError as error:
                    await backoff.after(error)
        except SpaceboxError:
            return  # Deleted, or the server is gone for good.
        finally:
            self._awaiting_hold = False


def _command(
    command: str | Sequence[str],
    env: Mapping[str, str] | None,
    cwd: str | None,
    user: str | None,
    timeout: float | None,
) -> dict[str, Any]:
    if timeout is not None and not 0 < timeout < 1e9:
        raise InvalidRequestError("timeout must be a positive number of seconds", field="timeout")
    return {
        "command": ["sh", "-c", command] if isinstance(command, str) else list(command),
        "env": dict(env or {}),
        "cwd": cwd,
        "user": user,
        "timeout": None if timeout is None else f"{max(timeout, 0.001):.3f}s",
        "start": True,
    }


def _outcome(accepted: Mapping[str, Any]) -> SandboxInfo:
    check_operation(accepted)
    if "sandbox" not in accepted:
        raise NotFoundError("the sandbox was deleted", resource="sandbox")
    return sandbox_info(accepted["sandbox"])
