"""Builds templates and manages their releases."""

import builtins
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol

from spacebox.client.commands.process import Callback, run_callback
from spacebox.client.files.transfer.sources import chunks_of
from spacebox.client.policy import policies
from spacebox.client.policy.policies import Destinations, PolicySource, Secrets
from spacebox.client.results import ReleaseInfo, TemplateInfo, template_info
from spacebox.client.transport import sse
from spacebox.client.transport.api import Api, Backoff, check_operation, idempotency_header, segment
from spacebox.client.transport.io import AsyncIo, BlockingIo, Io
from spacebox.model.errors import (
    BuildError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    SpaceboxError,
    UnavailableError,
)
from spacebox.model.ids import is_id
from spacebox.util.terminal import printable

LocalPath = str | os.PathLike[str]
Script = str | Sequence[str]
_ADMIN = "/admin/api/v1"
# In case the client is killed before it deletes the snapshot. A build may wait for hours.
_COMMIT_SNAPSHOT_EXPIRY = "86400s"


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


class AsyncTemplate:
    """The images that sandboxes start from, named `name`, `name:tag` or `name@sha256:...`."""

    _io: ClassVar[Io] = AsyncIo()

    @classmethod
    async def build(
        cls,
        name: str,
        context: LocalPath | None = None,
        *,
        dockerfile: LocalPath | None = None,
        image: str | None = None,
        archive: LocalPath | None = None,
        recipe: Mapping[str, Any] | LocalPath | None = None,
        build_args: Mapping[str, str] | None = None,
        build_secrets: Mapping[str, str | bytes | os.PathLike[str]] | None = None,
        target: str | None = None,
        tags: Sequence[str] = (),
        start: Script | bool = True,
        ready: Script | None = None,
        ready_timeout: float | None = None,
        vcpu: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        build_vcpu: int | None = None,
        build_memory_mib: int | None = None,
        allow: Destinations = (),
        deny: Destinations = (),
        secrets: Secrets | None = None,
        network_policy: PolicySource | None = None,
        force: bool = False,
        on_log: Callback | None = None,
        url: str | None = None,
        token: str | None = None,
    ) -> ReleaseInfo:
        """Build a release, tagged `latest` unless `name` or `tags` has a tag. Raises BuildError.

        The source is a Dockerfile and its `context`, a registry's `image`, an `archive` (an OCI
        layout, or what `docker save` writes), or a `recipe`. New sandboxes have `start` running and
        `ready` passed; these default to CMD and HEALTHCHECK. The network options apply to the
        build's steps. `build_secrets` are for `RUN --mount=type=secret`: each is a value, or a Path
        to read. If this call is interrupted, the build is cancelled.
        """
        from spacebox.client.builds import recipes

        api = Api(cls._io, url, token)
        name, tags = _name_and_tags(name, tags)
        inspect = recipes.inspector(Api(BlockingIo(), url, token), name, tags)
        source = recipes.BuildSource(
            context=context,
            dockerfile=dockerfile,
            image=image,
            archive=archive,
            recipe=recipe,
            build_args=build_args,
            target=target,
        )
        with tempfile.TemporaryDirectory() as scratch:
            translation = await api.io.blocking(partial(source.read, Path(scratch), inspect))
            if on_log:
                for note in translation.notes:
                    await run_callback(on_log, f"note: {note}\n")
            body = {
                "recipe": recipes.with_overrides(
                    translation.recipe,
                    start=start,
                    ready=ready,
                    ready_timeout=ready_timeout,
                    vcpu=build_vcpu,
                    memory_mib=build_memory_mib,
                ),
                "force": force,
                "publish_tags": tags,
                "secrets": await api.io.blocking(
                    partial(recipes.secrets_in_base64, build_secrets or {})
                ),
                "resources": {"vcpu": vcpu, "memory_mib": memory_mib, "disk_mib": disk_mib},
                "registry_logins": await api.io.blocking(
                    partial(recipes.logins, translation.recipe)
                ),
            }
            if allow or deny or secrets or network_policy:
                body["network_policy"] = await policies.build(
                    api, network_policy, allow, deny, secrets
                )
            for digest, file in translation.blobs.items():
                await api.retrying(partial(_upload, api, digest, file))
        return await _build_release(api, name, body, on_log)

    @classmethod
    async def commit(
        cls,
        name: str,
        source: str | _HasId,
        *,
        tags: Sequence[str] = (),
        start: Script | bool = True,
        ready: Script | None = None,
        ready_timeout: float | None = None,
        on_log: Callback | None = None,
        url: str | None = None,
        token: str | None = None,
    ) -> ReleaseInfo:
        """Make a release from the files of a sandbox or a snapshot. Raises BuildError.

        `source` is either one, or its id, or a sandbox's name. A sandbox carries on. The release
        has the source's shape, and its template's user, variables and start command.
        """
        from spacebox.client.builds import recipes

        api = Api(cls._io, url, token)
        name, tags = _name_and_tags(name, tags)
        snapshot_id = source_id = source if isinstance(source, str) else source.id
        async with AsyncExitStack() as stack:
            if not is_id("snap", source_id):
                path = f"/sandboxes/{segment(source_id)}:checkpoint"
                accepted = await api.operate("POST", path, {"expiry": _COMMIT_SNAPSHOT_EXPIRY})
                snapshot_id = accepted["snapshot_id"]
                stack.push_async_callback(_delete_quietly, api, f"/snapshots/{snapshot_id}")
                check_operation(accepted)
            origin = {"from_snapshot": {"id": snapshot_id}}
            recipe = recipes.with_overrides(
                {"origin": origin, "label": "reading the sandbox's disk"},
                start=start,
                ready=ready,
                ready_timeout=ready_timeout,
                vcpu=None,
                memory_mib=None,
            )
            return await _build_release(api, name, {"recipe": recipe, "publish_tags": tags}, on_log)

    @classmethod
    async def get(
        cls, name: str, *, url: str | None = None, token: str | None = None
    ) -> TemplateInfo:
        """Get a template and its releases."""
        api = Api(cls._io, url, token)
        return template_info(await api.call("GET", f"/templates/{segment(name)}"))

    @classmethod
    async def list(
        cls, *, url: str | None = None, token: str | None = None
    ) -> builtins.list[TemplateInfo]:
        """List the templates and their releases."""
        return [
            template_info(each) for each in await Api(cls._io, url, token).list_all("/templates")
        ]

    @classmethod
    async def tag(
        cls, reference: str, tag: str, *, url: str | None = None, token: str | None = None
    ) -> None:
        """Point `tag` at the release that `reference` names."""
        path = f"{_ADMIN}/templates/{segment(reference)}/tags"
        await Api(cls._io, url, token).call("POST", path, body={"tag": tag})

    @classmethod
    async def delete(
        cls, reference: str, *, url: str | None = None, token: str | None = None
    ) -> None:
        """Delete a template, a tag or a release. Sandboxes created from it are not affected."""
        await Api(cls._io, url, token).call("DELETE", f"{_ADMIN}/templates/{segment(reference)}")

    @classmethod
    async def prune(cls, *, url: str | None = None, token: str | None = None) -> int:
        """Delete the build cache and the untagged releases, and return the number of releases."""
        pruned = await Api(cls._io, url, token).call("POST", f"{_ADMIN}/templates:prune")
        return int(pruned["releases_deleted"])


def _name_and_tags(reference: str, tags: Sequence[str]) -> tuple[str, list[str]]:
    name, _, tag = reference.partition(":")
    return name, [*([tag] if tag else []), *([tags] if isinstance(tags, str) else tags)]


async def _delete_quietly(api: Api, path: str) -> None:
    with suppress(SpaceboxError):
        await api.call_once("DELETE", path)


async def _build_release(api: Api, name: str, body: object, on_log: Callback | None) -> ReleaseInfo:
    digest = await _wait_for_build(api, await _start_build(api, name, body), on_log)
    for release in template_info(await api.call("GET", f"/templates/{segment(name)}")).releases:
        if release.content_hash == digest:
            if release.warning and not on_log:
                logging.getLogger("spacebox").warning("spacebox: %s", printable(release.warning))
            return release
    raise NotFoundError("the release was deleted", resource="template")


async def _upload(api: Api, digest: str, path: Path) -> None:
    try:
        await api.call_once("GET", f"{_ADMIN}/blobs/{digest}")
    except NotFoundError:
        with path.open("rb") as file:
            content = chunks_of(file, api.io)
            await api.call_once("PUT", f"{_ADMIN}/blobs/{digest}", content=content, slow=True)


async def _start_build(api: Api, name: str, body: object) -> str:
    """Create the template if it is new, start a build, and return the build's API path."""
    template, is_new = f"{_ADMIN}/templates/{segment(name)}", True
    try:
        await api.call("POST", f"{_ADMIN}/templates", body={"name": name})
    except ConflictError as error:
        if error.details.get("reason") == "built_in":
            raise
        is_new = False
    try:
        build = await api.call(
            "POST", f"{template}/builds", body=body, headers=idempotency_header()
        )
    except (InvalidRequestError, NotFoundError):
        if is_new:
            await _delete_quietly(api, template)
        raise
    return f"{template}/builds/{build['job_id']}"


async def _wait_for_build(api: Api, path: str, on_log: Callback | None) -> str:
    try:
        build = await _follow_log(api, path, on_log)
    except BaseException as error:
        if not isinstance(error, UnavailableError):  # A restarted server resumes the build.
            with suppress(SpaceboxError):
                await api.call_once("POST", f"{path}:cancel")
        raise
    if build["state"] != "succeeded":
        raise BuildError(build["error"], job_id=build["job_id"])
    return str(build["content_hash"])


async def _follow_log(api: Api, path: str, on_log: Callback | None) -> Any:
    backoff, last = Backoff(api), "0"
    while True:
        parser, headers = sse.Parser(), {"last-event-id": last}
        try:
            async with api.open("GET", f"{path}/logs", events=True, headers=headers) as chunks:
                async for chunk in chunks:
                    backoff.reset()
                    for event_id, event in parser.feed(chunk):
                        if event["type"] == "finished":
                            return event["build"]
                        if on_log and event["type"] == "log":
                            await run_callback(on_log, event["text"])
                        last = event_id or last
            raise UnavailableError("the log ended before the build did")
        except SpaceboxError as error:
            await backoff.after(error)
