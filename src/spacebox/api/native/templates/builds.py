"""Routes for building templates."""

import json
from collections.abc import AsyncGenerator
from datetime import datetime
from typing import Annotated, Self

from fastapi import APIRouter, Path, Response
from pydantic import AfterValidator, BaseModel, Field

from spacebox.api.common import fields
from spacebox.api.common.context import Context, to_time
from spacebox.api.common.streaming import EVENT_STREAM, EventStream, Stream, sse
from spacebox.api.native.paging import Page, Paging
from spacebox.api.native.sandboxes.lifecycle import Resources
from spacebox.control.templates.builds import NewBuild
from spacebox.model import records
from spacebox.model.errors import NotFoundError
from spacebox.model.network.policy import NetworkPolicy
from spacebox.model.templates.builds import BaseConfig
from spacebox.model.templates.recipe import MAX_SECRET_BYTES, Base64Text, Recipe, Word
from spacebox.model.templates.references import canonical_registry

router = APIRouter(prefix="/admin/api/v1", tags=["templates"])

Registry = Annotated[str, AfterValidator(canonical_registry)]
Digest = Annotated[str, Path(pattern=r"^[0-9a-f]{64}$")]


Logins = Annotated[dict[Registry, fields.Login], Field(max_length=100, default_factory=dict)]
Tags = Annotated[list[fields.Tag], Field(max_length=64, default_factory=list)]
SecretValue = Annotated[Base64Text, Field(max_length=MAX_SECRET_BYTES * 4 // 3 + 4)]


class StartBuild(fields.StrictBody):
    recipe: Recipe
    force: bool = Field(default=False, description="Take no step from the cache.")
    publish_tags: Tags
    network_policy: NetworkPolicy | None = Field(
        default=None, description="For the steps. The default is the template's."
    )
    resources: Resources | None = Field(default=None, description="Its sandboxes' default shape.")
    registry_logins: Logins
    secrets: Annotated[dict[Word, SecretValue], Field(max_length=100)] = Field(
        default_factory=dict, description="For the steps' secret mounts: base64, by id."
    )


class InspectBase(fields.StrictBody):
    reference: Annotated[fields.Text, Field(min_length=1, max_length=512)] | None = Field(
        default=None, description="As after FROM. Without it, only the platform is given."
    )
    publish_tags: Tags
    registry_logins: Logins


class Build(BaseModel):
    job_id: str
    template_name: str
    state: records.BuildState
    content_hash: str | None
    error: str | None
    warning: str | None
    created_at: datetime
    completed_at: datetime | None

    @classmethod
    def of(cls, build: records.Build, name: str) -> Self:
        return cls(
            job_id=build.id,
            template_name=name,
            state=build.state,
            content_hash=build.digest,
            error=build.error,
            warning=build.warning,
            created_at=to_time(build.created_at),
            completed_at=to_time(build.completed_at) if build.completed_at else None,
        )


class Blob(BaseModel):
    sha256: str


@router.get("/blobs/{sha256}", operation_id="getBlob")
async def get_blob(sha256: Digest, call: Context) -> Blob:
    if not await call.services.builds.has_blob(call.organization_id, sha256):
        raise NotFoundError("there is no such blob", resource="blob")
    return Blob(sha256=sha256)


@router.put("/blobs/{sha256}", operation_id="putBlob")
async def put_blob(sha256: Digest, call: Context) -> Blob:
    """The body is a file or an archive for a recipe to name. It is kept for at least an hour."""
    await call.services.builds.put_blob(call.organization_id, sha256, call.request.stream())
    return Blob(sha256=sha256)


@router.post("/templates/{name}/builds", status_code=202, operation_id="startBuild")
async def start_build(name: str, body: StartBuild, call: Context) -> Build:
    new = NewBuild(
        recipe=body.recipe,
        force=body.force,
        tags=body.publish_tags,
        network_policy=body.network_policy,
        resources=body.resources.model_dump(exclude_none=True) if body.resources else {},
        logins={host: each.value for host, each in body.registry_logins.items()},
        secrets=body.secrets,
    )
    # A stored fingerprint must offer no way to test guesses at a password.
    key = call.idempotency_key(body.model_copy(update={"registry_logins": {}, "secrets": {}}))
    service = call.services.builds
    build = await service.start(call.organization_id, name, new, key)
    return Build.of(await service.get(call.organization_id, name, build.id, call.wait), name)


@router.post("/templates/{name}/builds:inspect_base", operation_id="inspectBase")
async def inspect_base(name: str, body: InspectBase, call: Context) -> BaseConfig:
    """What a client needs to translate a Dockerfile. The template need not exist yet."""
    logins = {host: each.value for host, each in body.registry_logins.items()}
    return await call.services.builds.inspect_base(
        call.organization_id, name, body.publish_tags, body.reference, logins
    )


@router.get("/templates/{name}/builds", operation_id="listBuilds")
async def list_builds(name: str, call: Context, window: Paging) -> Page[Build]:
    found = await call.services.builds.page(
        call.organization_id, name, window.after, window.limit + 1
    )
    return window.page([Build.of(each, name) for each in found], lambda build: build.job_id)


@router.get("/templates/{name}/builds/{job_id}", operation_id="getBuild")
async def get_build(name: str, job_id: str, call: Context) -> Build:
    build = await call.services.builds.get(call.organization_id, name, job_id, call.wait)
    return Build.of(build, name)


@router.post("/templates/{name}/builds/{job_id}:cancel", operation_id="cancelBuild")
async def cancel_build(name: str, job_id: str, call: Context) -> Build:
    return Build.of(await call.services.builds.cancel(call.organization_id, name, job_id), name)


@router.get(
    "/templates/{name}/builds/{job_id}/logs",
    operation_id="streamBuildEvents",
    responses=EVENT_STREAM,
)
async def get_build_log(name: str, job_id: str, call: Context) -> Response:
    """The text so far; or as a stream, `log` events until the last, which is `finished`."""
    service, owner = call.services.builds, call.organization_id
    build = await service.get(owner, name, job_id)
    pieces = service.log(build, call.last_event_id or 0, follow=call.wants_events)

    async def events() -> AsyncGenerator[bytes, None]:
        async for sequence, text, _ in pieces:
            yield sse("log", json.dumps({"type": "log", "text": text}), sequence)
        view = Build.of(await service.get(owner, name, job_id), name).model_dump(mode="json")
        yield sse("finished", json.dumps({"type": "finished", "build": view}))

    if call.wants_events:
        return EventStream(events())
    return Stream((piece.text.encode() async for piece in pieces), "text/plain", {})
