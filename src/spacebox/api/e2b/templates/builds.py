"""E2B's routes for building a template: ask for a build, upload its files, start it, and poll."""

import re
import time
from typing import Annotated

from fastapi import APIRouter, Path, Query
from pydantic import Field

from spacebox.api.common import fields
from spacebox.api.common.context import Call, Context, to_time
from spacebox.api.e2b.envd.connect import Message
from spacebox.api.e2b.middleware import UPLOADS
from spacebox.api.e2b.sandboxes import sources
from spacebox.api.e2b.sandboxes.requests import ResourceFields
from spacebox.api.e2b.templates.recipes import StartBuild, recipe_for
from spacebox.control.accounts.signed_tokens import is_same
from spacebox.control.sandboxes import shapes
from spacebox.control.templates.builds import NewBuild
from spacebox.model.errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    UnauthorizedError,
)
from spacebox.model.ids import new_uuid
from spacebox.model.network.policy import DENY_ALL, Egress, NetworkPolicy
from spacebox.model.operations import IdempotencyKey
from spacebox.model.templates import references
from spacebox.model.templates.builds import TemplateReference

router = APIRouter()

_UPLOAD_SECONDS = 3600
_LOG_PAGE = 100
_STATUSES = {"succeeded": "ready", "failed": "error", "canceled": "error"}
_ALLOW_ALL = NetworkPolicy(egress=Egress(default_action="allow"))

FilesHash = Annotated[str, Path(pattern=r"^[\w-]{1,128}$")]


class RequestBuild(ResourceFields):
    name: fields.TemplateReference | None = None
    alias: fields.TemplateReference | None = None
    tags: Annotated[list[fields.Tag] | None, Field(max_length=64)] = None
    min_free_disk_mb: Annotated[int | None, Field(ge=0)] = None

    def shape(self, default_disk_mib: int) -> dict[str, int]:
        """A sandbox's own disk starts empty, but for what its filesystem takes."""
        needed = (self.min_free_disk_mb or 0) * 9 // 8
        return self.resources | ({"disk_mib": needed} if needed > default_disk_mib else {})


@router.post("/v3/templates", status_code=202)
async def request_build(body: RequestBuild, call: Context) -> Message:
    if not (text := body.name or body.alias) or "@" in text:
        raise InvalidRequestError("a template needs a name, with or without a tag", field="name")
    name, owner, build_id = TemplateReference.parse(text).name, call.organization_id, new_uuid()
    tags = [*text.split(":")[1:], *(body.tags or ())] or [sources.DEFAULT_TAG]
    settings = call.services.settings
    shapes.resolve_shape(shape := body.shape(settings.default_disk_mib), settings)
    try:
        await call.services.templates.put(owner, name, None, None, None, replacing=False)
    except ConflictError as error:
        if error.details.get("reason") == "built_in":
            raise
    await call.services.kv.put(owner, f"build/{name}/{build_id}", {"tags": tags, "shape": shape})
    names = {"names": [name], "aliases": [name], "tags": tags}
    return {"templateID": name, "buildID": build_id, "public": False, **names}


@router.get("/templates/{name}/files/{files}", status_code=201)
async def find_files(name: str, files: FilesHash, call: Context) -> Message:
    owner, expiry = call.organization_id, int(time.time()) + _UPLOAD_SECONDS
    signature = call.services.tokens.sign(_subject(owner, files, expiry), call.caller.key_id)
    path = f"{UPLOADS}{owner}/{files}/{expiry}/{signature}"
    url = call.request.url.replace(path=path, query="")
    if call.services.settings.preview_https:
        url = url.replace(scheme="https")
    return {"present": await _blob(call, files) is not None, "url": str(url)}


@router.put(UPLOADS + "{owner}/{files}/{expiry}/{signature}")
async def upload_files(
    owner: str, files: FilesHash, expiry: int, signature: str, call: Context
) -> None:
    tokens, subject = call.services.tokens, _subject(owner, files, expiry)
    if is_same(signature, tokens.fingerprint(subject)):  # The first release named no key.
        issued = expiry - _UPLOAD_SECONDS
        key_ids = await tokens.accept_legacy(owner, issued, issued + 1)
    else:
        key_ids = await tokens.accept(subject, signature)
    if expiry < time.time() or not key_ids:
        raise UnauthorizedError("the upload's URL is wrong or has expired, or its key was revoked")
    digest = await call.services.builds.put_blob(owner, None, call.request.stream())
    await call.services.kv.put(owner, f"files/{files}", {"digest": digest})


@router.post("/v2/templates/{name}/builds/{build}", status_code=202)
async def start_build(name: str, build: str, body: StartBuild, call: Context) -> None:
    owner, requested = call.organization_id, await _requested(call, name, build)
    template = (
        None if body.image else await sources.reference_for(call, body.from_template or "base")
    )
    hashes = {step.files_hash for step in body.steps if step.files_hash}
    blobs = {each: digest for each in hashes if (digest := await _blob(call, each))}
    login = body.login
    new = NewBuild(
        recipe=recipe_for(body, template, blobs),
        force=body.force or any(step.force for step in body.steps),
        tags=[sources.native_tag(tag) for tag in requested["tags"]],
        network_policy=_ALLOW_ALL if call.services.policies.guests_have_network else DENY_ALL,
        resources=requested["shape"],
        logins={references.parse(body.image).registry: login} if login and body.image else {},
        id=f"build_{build}",
    )
    await call.services.builds.start(
        owner, name, new, IdempotencyKey(f"{owner} {name} {build}", "")
    )


@router.get("/templates/{name}/builds/{build}/status")
async def build_status(
    name: str,
    build: str,
    call: Context,
    offset: Annotated[int, Query(alias="logsOffset", ge=0, lt=2**31)] = 0,
) -> Message:
    service, entries = call.services.builds, list[Message]()
    status: Message = {"templateID": name, "buildID": build, "logs": [], "logEntries": entries}
    try:
        found = await service.get(call.organization_id, name, f"build_{build}")
    except NotFoundError:
        await _requested(call, name, build)
        return status | {"status": "waiting"}
    async for piece in service.log(found, offset, follow=False):
        when, text = to_time(piece.created_at), piece.text.removesuffix("\n")
        entries.append({"timestamp": when, "level": "info", "message": text})
        if len(entries) == _LOG_PAGE:
            break
    if found.error:
        step = re.match(r"step ([0-9]+):", found.error)
        status["reason"] = {"message": found.error} | ({"step": step[1]} if step else {})
    return status | {"status": _STATUSES.get(found.state, "building")}


async def _requested(call: Call, name: str, build: str) -> Message:
    if requested := await call.services.kv.get(call.organization_id, f"build/{name}/{build}"):
        return requested
    raise NotFoundError("there is no such build", resource="build")


async def _blob(call: Call, files: str) -> str | None:
    record = await call.services.kv.get(call.organization_id, f"files/{files}")
    kept = record and await call.services.builds.has_blob(call.organization_id, record["digest"])
    return str(record["digest"]) if record and kept else None


def _subject(owner: str, files: str, expiry: int) -> str:
    return f"upload {owner} {files} {expiry}"
