"""AsyncSandbox, the entry point of the SDK."""

import builtins
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Literal, Self

from spacebox.client import arguments
from spacebox.client.coding.shell import AsyncShell
from spacebox.client.commands.code import AsyncContexts, Execution, context_id, execute
from spacebox.client.commands.process import (
    AsyncProcess,
    Callback,
    lossless_process,
    run_callback,
    start_process,
    start_terminal,
)
from spacebox.client.files.sandbox_files import AsyncFiles
from spacebox.client.files.transfer.sources import DataSource
from spacebox.client.policy import policies
from spacebox.client.policy.policies import Destinations, PolicySource, Secrets
from spacebox.client.results import (
    DatasetInfo,
    ProcessInfo,
    Result,
    SandboxInfo,
    SessionInfo,
    SnapshotInfo,
    Stats,
    from_json,
    sandbox_info,
)
from spacebox.client.sandbox import forks
from spacebox.client.sandbox.create_request import create_sandbox
from spacebox.client.sandbox.keepalive import Keepalive
from spacebox.client.sandbox.network import AsyncNetwork
from spacebox.client.sandbox.ports import AsyncPorts
from spacebox.client.transport.api import Api, check_operation, segment
from spacebox.client.transport.io import AsyncIo, Io
from spacebox.client.volumes import VolumesByPath, mounts_body
from spacebox.model.errors import (
    NotFoundError,
    SpaceboxError,
)
from spacebox.model.sandbox.code import CodeContext
from spacebox.model.sandbox.command_limits import Limits
from spacebox.model.sandbox.spec import TakesEffect
from spacebox.util.terminal import printable


class AsyncSandbox:
    """A microVM. Get one from `create` or `connect`; leaving its `with` block deletes it.

    `url` and `token` default to SPACE_API_URL and SPACE_API_TOKEN. With no URL, the server of
    this user's spacebox home is used, and is started if it isn't running.
    """

    _io: ClassVar[Io] = AsyncIo()

    def __init__(self, api: Api, info: SandboxInfo) -> None:
        self.id = info.id
        self.info = info
        self._api = api
        self._path = f"/sandboxes/{info.id}"
        self.files = AsyncFiles(api, self._path)
        self.network = AsyncNetwork(api, self._path)
        self.ports = AsyncPorts(api, self._path)
        self.contexts = AsyncContexts(api, self._path)
        self._keepalive = Keepalive(api, self._path)
        self._keep_on_exit = False

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    @classmethod
    async def create(
        cls,
        template: str | None = None,
        *,
        image: str | None = None,
        pull: bool = False,
        on_progress: Callback | None = None,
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
        snapshot: str | SnapshotInfo | None = None,
        idle_timeout: float | None = None,
        idle_action: Literal["suspend", "delete"] | None = None,
        auto_lifecycle: Mapping[str, Any] | None = None,
        max_lifetime: float | None = None,
        max_lifetime_action: Literal["suspend", "delete"] = "suspend",
        suspended_expiry: float | None = None,
        datasets: Mapping[str, str | DatasetInfo] | None = None,
        volumes: VolumesByPath | None = None,
        reuse: bool = False,
        wait_for_capacity: float | None = None,
        url: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Create a sandbox, from the template `seed` by default, and wait until it runs.

        An `ephemeral` one is deleted a few seconds after this program ends, however it ends.

        It can reach only what `allow` lists. `secrets` maps "NAME@HOST" to a value or a Credential:
        the guest gets a placeholder in NAME, which the gateway replaces in requests to HOST.
        `network_policy` is a whole policy or a policy file, which `allow`, `deny` and `secrets`
        extend.

        `datasets` maps paths in the guest to datasets, which are mounted there read-only.
        `volumes` maps paths to volumes or their names, which are mounted writable. Give another
        mode in a pair, as in `{"/cache": ("pip", "cow")}`: "ro" is read-only, and "cow" has a
        private writable layer.

        With a `snapshot` in place of a template, it resumes from that snapshot. With an `image`,
        the server pulls that from its registry, and `on_progress` gets a line at each stage. A tag
        that was checked in the last minute is not checked again, unless `pull` is set.

        It is suspended after `idle_timeout` seconds unused, or after `max_lifetime` seconds even
        if busy, and wakes when it is next used. It is deleted only if one of those actions is
        "delete", or after `suspended_expiry` seconds suspended. `info.deletes_at` says when.

        If the host is full, this waits for `wait_for_capacity` seconds, or by default for as long
        as the server's queue moves. For `reuse`, see `get_or_create`.
        """
        api = Api(cls._io, url, token)
        body: dict[str, Any] = {
            "snapshot_id": None if snapshot is None else arguments.snapshot_id(snapshot),
            "idle_timeout": arguments.duration("idle_timeout", idle_timeout),
            "idle_action": idle_action,
            "auto_lifecycle": auto_lifecycle,
            "max_lifetime": arguments.duration("max_lifetime", max_lifetime),
            "max_lifetime_action": max_lifetime_action,
            "suspended_expiry": arguments.duration("suspended_expiry", suspended_expiry),
            "name": name,
            "env": dict(env or {}),
            "metadata": dict(metadata or {}),
            "resources": {"vcpu": vcpu, "memory_mib": memory_mib, "disk_mib": disk_mib},
            "require_isolation": require_isolation,
            "ephemeral": ephemeral,
            "reuse": reuse,
            "volume_mounts": mounts_body(volumes),
            "datasets": {
                path: each if isinstance(each, str) else each.name
                for path, each in (datasets or {}).items()
            },
        }
        if template is not None:
            body["template"] = template
        if image is not None or pull:
            login = await api.io.blocking(partial(arguments.registry_login, image))
            body |= {"image": image, "pull": pull, "registry_login": login}

        async def with_policy() -> dict[str, Any]:
            if not (allow or deny or secrets or network_policy):
                return body
            policy = await policies.build(api, network_policy, allow, deny, secrets)
            return body | {"network_policy": policy}

        report = partial(run_callback, on_progress) if image and on_progress else None
        accepted = await create_sandbox(api, with_policy, wait_for_capacity, report)
        is_new = accepted["operation"]["kind"] == "create_sandbox"
        try:
            sandbox = cls(api, arguments.sandbox_after(accepted))
        except SpaceboxError:
            if is_new:  # The caller gets no handle with which to delete it.
                with suppress(SpaceboxError):
                    await api.operate("DELETE", f"/sandboxes/{accepted['sandbox_id']}")
            raise
        if image and is_new and (warning := sandbox.info.image_warning):
            logging.getLogger("spacebox").warning("spacebox: %s", printable(warning))
        if accepted["sandbox"]["ephemeral"]:
            await sandbox._keepalive.start()
        else:
            sandbox._keep_on_exit = reuse
        return sandbox

    @classmethod
    async def get_or_create(cls, name: str, template: str | None = None, **options: Any) -> Self:
        """Get the sandbox with this name and wake it, or create it if there is none.

        `options` are those of `create`, and don't change a sandbox that exists. Leaving a `with`
        block does not delete it, so that it can be found again.
        """
        return await cls.create(template, name=name, reuse=True, **options)

    @classmethod
    async def connect(
        cls,
        sandbox_id: str,
        *,
        hold: bool = False,
        url: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Get an existing sandbox by its id or its name, in whatever state it is.

        With `hold`, an ephemeral one lasts until this program has ended too.
        """
        api = Api(cls._io, url, token)
        body = await api.call("GET", f"/sandboxes/{segment(sandbox_id)}")
        sandbox = cls(api, sandbox_info(body))
        if hold and body["ephemeral"]:
            await sandbox._keepalive.start()
        return sandbox

    @classmethod
    async def list(
        cls,
        *,
        metadata: Mapping[str, str | int | bool] | None = None,
        state: str | Sequence[str] = (),
        url: str | None = None,
        token: str | None = None,
    ) -> builtins.list[SandboxInfo]:
        """List the sandboxes that have all of `metadata` and any of `state`, newest first."""
        found = await Api(cls._io, url, token).list_all(
            "/sandboxes", **arguments.filters(metadata, state)
        )
        return [sandbox_info(each) for each in found]

    @classmethod
    async def delete_matching(
        cls,
        *,
        metadata: Mapping[str, str | int | bool] | None = None,
        state: str | Sequence[str] = (),
        all: bool = False,
        url: str | None = None,
        token: str | None = None,
    ) -> builtins.list[str]:
        """Delete the sandboxes that `list` finds, and return their ids. `all=True` deletes all."""
        api, query = Api(cls._io, url, token), arguments.filters(metadata, state)
        replies = await api.list_all("/sandboxes", "DELETE", all=all, **query)
        for reply in replies:
            check_operation({"operation": await api.wait_for_operation(reply["operation_id"])})
        return [reply["sandbox_id"] for reply in replies]

    @classmethod
    async def list_snapshots(
        cls, *, url: str | None = None, token: str | None = None
    ) -> builtins.list[SnapshotInfo]:
        """List the organization's snapshots, newest first, including those of deleted sandboxes."""
        return [
            from_json(SnapshotInfo, each)
            for each in await Api(cls._io, url, token).list_all("/snapshots")
        ]

    @classmethod
    async def delete_snapshot(
        cls, snapshot: str | SnapshotInfo, *, url: str | None = None, token: str | None = None
    ) -> None:
        """Delete a snapshot. Sandboxes that were created from it are not affected."""
        await Api(cls._io, url, token).call(
            "DELETE", f"/snapshots/{segment(arguments.snapshot_id(snapshot))}"
        )

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: DataSource | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        limits: Limits | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        capture: bool = True,
    ) -> Result:
        """Run a command and wait for its result. A string is run by `sh -c`, and a list directly.

        A command that fails, or exceeds its `timeout` in seconds or its `limits`, raises nothing:
        see `Result.check`. If this call is interrupted, the command is killed. If the sandbox is
        asleep when the `timeout` ends, and may not be woken, this raises NotRunningError.
        """
        body = arguments.command_body(
            command, env=env, cwd=cwd, user=user, timeout=timeout, limits=limits
        )
        process = await lossless_process(self._api, self._path, body, stdin, timeout)
        try:
            return await process.wait(on_stdout=on_stdout, on_stderr=on_stderr, capture=capture)
        except BaseException as error:
            await process._abandon(error)
            raise

    async def run_code(
        self,
        code: str,
        *,
        language: str | None = None,
        context: str | CodeContext | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
    ) -> Execution:
        """Run Python, JavaScript or Bash in a kernel that keeps its variables between calls.

        This needs the template `code-interpreter`. An exception in the code is returned in
        `Execution.error`, as is a `timeout`, which interrupts the code.
        """
        body = {
            "code": code,
            "language": language,
            "context_id": None if context is None else context_id(context),
            "env": dict(env or {}),
            "timeout": arguments.duration("timeout", timeout),
        }
        return await execute(
            self._api, self._path, body, {"stdout": on_stdout, "stderr": on_stderr}
        )

    async def start(
        self,
        command: str | Sequence[str],
        *,
        stdin: DataSource | bool | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        limits: Limits | None = None,
    ) -> AsyncProcess:
        """Start a command in the background. With `stdin=True`, write its input yourself."""
        body = arguments.command_body(
            command, env=env, cwd=cwd, user=user, timeout=timeout, limits=limits
        )
        return await start_process(self._api, self._path, body, stdin)

    def shell(self, name: str = "default", *, user: str | None = None) -> AsyncShell:
        """Get the shell with this name and user, which keeps its state between commands."""
        return AsyncShell(self, name, user)

    async def terminal(
        self,
        command: str | Sequence[str] = ("/bin/sh",),
        *,
        cols: int = 80,
        rows: int = 24,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
    ) -> AsyncProcess:
        """Start a command on a terminal. Write keys to it, and read all its output as `stdout`."""
        body = arguments.command_body(command, env=env, cwd=cwd, user=user, timeout=timeout)
        body["size"] = {"cols": cols, "rows": rows}
        return await start_terminal(self._api, self._path, body)

    async def sessions(self) -> builtins.list[SessionInfo]:
        """List the last week's commands, terminals, watches and port sessions, newest first."""
        return [
            from_json(SessionInfo, each)
            for each in await self._api.list_all(f"{self._path}/sessions")
        ]

    async def revoke_session(self, session_id: str) -> None:
        """Revoke a session's tokens and close its streams. A terminal ends; a command runs on."""
        await self._api.call("DELETE", f"{self._path}/sessions/{segment(session_id)}")

    async def process(self, process_id: str) -> AsyncProcess:
        """Get a command that any client started earlier. Its output is read from the start."""
        process = AsyncProcess(self._api, self._path, process_id)
        process._written = (await self._api.call("GET", process._path))["stdin_bytes"]
        return process

    async def processes(self, *, ended: bool = False) -> builtins.list[ProcessInfo]:
        """List the running commands, oldest first. `ended` adds those of the last week."""
        found = await self._api.list_all(f"{self._path}/processes", ended=ended)
        infos = (from_json(ProcessInfo, each | {"id": each["process_id"]}) for each in found)
        return sorted(infos, key=lambda each: each.created_at)

    async def refresh(self) -> SandboxInfo:
        """Read `info` again from the server."""
        self.info = sandbox_info(await self._api.call("GET", self._path))
        return self.info

    async def pause(self) -> None:
        """Freeze the VM. It keeps its memory, and uses no CPU."""
        await self._operate("pause")

    async def wake(self) -> None:
        """Resume a paused or suspended sandbox, or boot a stopped one from its disk."""
        await self._operate("wake")

    async def suspend(self) -> None:
        """Save the sandbox's memory, processes and disk, and free its VM."""
        await self._operate("suspend")

    async def stop(self, *, force: bool = False) -> None:
        """End the sandbox's processes and keep its disk. With `force`, unsynced writes are lost."""
        await self._operate("kill" if force else "stop")

    async def boot(self) -> None:
        """Wake the sandbox, or boot it from disk if it failed or its memory can't be restored."""
        await self._operate("start")

    async def checkpoint(
        self, label: str | None = None, *, expiry: float | None = None, temporary: bool = False
    ) -> SnapshotInfo:
        """Take a snapshot. The sandbox keeps running.

        It is deleted after `expiry` seconds, or with the sandbox if it is `temporary`.
        """
        body: dict[str, Any] = {"label": label} | ({"temporary": True} if temporary else {})
        if expiry is not None:
            body["expiry"] = arguments.duration("expiry", expiry)
        accepted = await self._operate("checkpoint", body)
        return from_json(
            SnapshotInfo, await self._api.call("GET", f"/snapshots/{accepted['snapshot_id']}")
        )

    async def snapshots(self) -> builtins.list[SnapshotInfo]:
        """List this sandbox's snapshots."""
        return [
            from_json(SnapshotInfo, each)
            for each in await self._api.list_all(f"{self._path}/snapshots")
        ]

    async def rollback(self, snapshot: str | SnapshotInfo, *, wake: bool = True) -> None:
        """Restore one of this sandbox's snapshots, by id or label. Later changes are lost."""
        await self._operate(
            "rollback", {"snapshot_name": arguments.snapshot_id(snapshot), "auto_restart": wake}
        )

    async def enable_snapshots(self, interval: float = 900, keep: int = 4) -> None:
        """Take a snapshot every `interval` seconds while running, and keep the newest `keep`."""
        await self._operate(
            "enable_snapshots", {"interval": arguments.duration("interval", interval), "keep": keep}
        )

    async def disable_snapshots(self) -> None:
        """Stop taking periodic snapshots. Those already taken are kept."""
        await self._operate("disable_snapshots")

    async def fork(
        self,
        count: int | None = None,
        *,
        names: Sequence[str] | None = None,
        metadata: forks.ForkMetadata | None = None,
    ) -> builtins.list[Self]:
        """Create independent copies that resume from now. If any fails, none is kept.

        `metadata` is added to this sandbox's: a mapping for all, or a list with one for each.
        `count` defaults to the length of `names` or of that list, or else to 1.
        """
        children = []
        for body in await forks.fork(self._api, self._path, count, names, metadata):
            children.append(child := type(self)(self._api, sandbox_info(body)))
            if body["ephemeral"]:
                await child._keepalive.start()
        return children

    async def resize(
        self, *, vcpu: int | None = None, memory_mib: int | None = None, disk_mib: int | None = None
    ) -> dict[str, TakesEffect]:
        """Change its shape, and return when each given value takes effect.

        That is "now", "next_wake" or "next_boot". A disk grows while it runs, and never shrinks.
        """
        resources = {"vcpu": vcpu, "memory_mib": memory_mib, "disk_mib": disk_mib}
        accepted = await self._api.operate("PATCH", self._path, {"resources": resources})
        self.info = arguments.sandbox_after(accepted)
        return dict(accepted["operation"]["result"].get("takes_effect", {}))

    async def set_timeout(self, seconds: float) -> None:
        """Change the sandbox's `idle_timeout`, and restart its countdown."""
        body = {"timeout": arguments.duration("timeout", seconds)}
        await self._api.call("POST", f"{self._path}:set_timeout", body=body)
        await self.refresh()

    async def keep(self) -> None:
        """Let an ephemeral sandbox outlive this program, and its `with` block."""
        accepted = await self._api.operate("PATCH", self._path, {"ephemeral": False})
        self.info = arguments.sandbox_after(accepted)
        self._keep_on_exit = True
        self._keepalive.stop()

    async def stats(self) -> Stats:
        """Get the sandbox's use of CPU, memory and network."""
        return from_json(Stats, await self._api.call("GET", f"{self._path}/stats"))

    async def delete(self) -> None:
        """Delete the sandbox and its disk. It is not an error if it is already deleted."""
        with suppress(NotFoundError):
            check_operation(await self._api.operate("DELETE", self._path))
        self._keepalive.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._keep_on_exit:
            await self.delete()

    async def _operate(self, verb: str, body: object = None) -> Any:
        accepted = await self._api.operate("POST", f"{self._path}:{verb}", body)
        self.info = arguments.sandbox_after(accepted)
        return accepted
