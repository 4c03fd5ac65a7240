"""E2B's routes for templates and their tags. A template's id is its name."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from spacebox.api.common import fields
from spacebox.api.common.context import Call, Context, to_time
from spacebox.api.e2b.envd.connect import Message
from spacebox.api.e2b.envd.context import CamelModel
from spacebox.api.e2b.sandboxes import sources
from spacebox.model.errors import FailedPreconditionError, NotFoundError

router = APIRouter()

Tags = Annotated[list[fields.Tag], Field(max_length=64)]


class Assign(CamelModel):
    target: str
    tags: Tags


class Unassign(CamelModel):
    name: fields.TemplateName
    tags: Tags


@router.get("/templates/aliases/{name:path}")
async def find_alias(name: str, call: Context) -> Message:
    bare = name.partition(":")[0]
    try:
        await sources.reference_for(call, name) if ":" in name else await _releases(call, name)
    except NotFoundError:
        if snapshot := await sources.snapshot_for(call, name):
            return {"templateID": snapshot.id, "public": False}
        raise
    built_in = await call.services.templates.is_built_in(call.organization_id, bare)
    return {"templateID": bare, "public": built_in}


@router.post("/templates/tags", status_code=201)
async def assign_tags(body: Assign, call: Context) -> Message:
    owner, reference = call.organization_id, await sources.reference_for(call, body.target)
    for tag in body.tags:
        await call.services.templates.tag(owner, reference, sources.native_tag(tag))
    release = await call.services.builds.release(owner, reference)
    return {"tags": body.tags, "buildID": sources.release_id(release.digest)}


@router.delete("/templates/tags", status_code=204)
async def remove_tags(body: Unassign, call: Context) -> None:
    # As tags alone: a build's id would resolve to its release, and delete that.
    references = dict.fromkeys(f"{body.name}:{sources.native_tag(tag)}" for tag in body.tags)
    try:
        for reference in references:
            await call.services.templates.delete(call.organization_id, reference)
    except FailedPreconditionError as error:
        raise NotFoundError(error.message, resource="template") from None


@router.get("/templates/{name}/tags")
async def list_tags(name: str, call: Context) -> list[Message]:
    return await _releases(call, name)


@router.get("/v2/templates/{name}")
async def get_template(name: str, call: Context) -> Message:
    listing = await call.services.templates.get(call.organization_id, name)
    template = listing.template
    built_in = await call.services.templates.is_built_in(call.organization_id, name)
    return {
        "templateID": name,
        "names": [name],
        "public": built_in,
        "isDefault": built_in,
        "createdAt": to_time(template.created_at),
        "updatedAt": to_time(template.updated_at),
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,
        "buildCount": len(listing.releases),
        "buildStatus": "ready" if listing.releases else "waiting",
    }


@router.delete("/templates/{name}", status_code=204)
async def delete_template(name: str, call: Context) -> None:
    """It deletes snapshots too: one by its id, or all that have this name."""
    owner, deleted = call.organization_id, False
    while snapshot := await sources.snapshot_for(call, name):
        await call.services.snapshots.delete(owner, snapshot.id)
        deleted = True
    if not deleted:
        if ":" in name or "@" in name:
            raise NotFoundError("there is no such template or snapshot", resource="template")
        await call.services.templates.delete(owner, name)


async def _releases(call: Call, name: str) -> list[Message]:
    listing = await call.services.templates.get(call.organization_id, name)
    return [
        {
            "tag": sources.e2b_tag(tag),
            "buildID": sources.release_id(row.digest),
            "createdAt": to_time(row.built_at),
        }
        for row, _ in listing.releases
        for tag in row.tags
    ]
