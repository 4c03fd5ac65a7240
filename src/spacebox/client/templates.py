"""Builds templates and manages their releases."""

import builtins
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from spacebox.client.policy import policies
from spacebox.client.policy.policies import Destinations, PolicySource, Secrets
from spacebox.client.process import Callback, run_callback
from spacebox.client.results import ReleaseInfo, TemplateInfo, template_info
from spacebox.client.transfer.sources import chunks_of
from spacebox.client.transport import sse
from spacebox.client.transport.api import Api, Backoff, idempotency_header, segment
from spacebox.client.transport.io import AsyncIo, Io
from spacebox.model.errors import (
    BuildError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    SpaceboxError,
    UnavailableError,
)

LocalPath = str | os.PathLike[str]
Script = str | Sequence[str]
_ADMIN = "/admin/api/v1"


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
        build's steps. If this call is interrupted, the build is cancelled.
        """
        from spacebox.client.builds import recipes

        api = Api(cls._io, url, token)
        name, _, tag = name.partition(":")
        tags = [tags] if isinstance(tags, str) else tags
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
            translation = await api.io.blocking(partial(source.read, Path(scratch)))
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
                "publish_tags": [tag, *tags] if tag else list(tags),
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
        digest = await _wait_for_build(api, await _start_build(api, name, body), on_log)
        releases = template_info(await api.call("GET", f"/templates/{segment(name)}")).releases
        for release in releases:
            if release.content_hash == digest:
                return release
        raise NotFoundError("the release was deleted", resource="template")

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
    except InvalidRequestError:
        if is_new:
            with suppress(SpaceboxError):
                await api.call_once("DELETE", template)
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
