"""E2B's routes for a volume's files. They take that volume's token, and no API key."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, Field

from spacebox.api.common.context import to_time
from spacebox.api.common.fields import GuestPath
from spacebox.api.common.middleware import bearer, set_actor
from spacebox.api.common.streaming import download_response
from spacebox.api.e2b.envd.connect import Message
from spacebox.api.e2b.volumes.volumes import TOKEN_PREFIX, token_subject
from spacebox.control.services import Services
from spacebox.model.errors import ConflictError, NotFoundError, UnauthorizedError
from spacebox.model.node import Files
from spacebox.model.sandbox.files import Download, FileEntry, Upload

ROOT = "volumecontent"

router = APIRouter(prefix=f"/{ROOT}/{{volume_id}}")

_Id = Annotated[int, Field(ge=0, lt=2**32 - 1)]


class Target(BaseModel):
    path: GuestPath


class Listing(Target):
    depth: Annotated[int, Field(ge=1, le=2**32)] = 1


class Permissions(BaseModel):
    uid: _Id | None = None
    gid: _Id | None = None
    mode: Annotated[int, Field(ge=0, le=0o7777)] | None = None

    async def apply(self, files: Files, path: str) -> Message:
        if (self.uid, self.gid, self.mode) != (None, None, None):
            await files.set_permissions(path, uid=self.uid, gid=self.gid, mode=self.mode)
        return _entry(await files.stat(path, None, detailed=True))


class Creation(Target, Permissions):
    # Replace what is there, and make the parents.
    force: bool = False


@dataclass(frozen=True)
class VolumeCall:
    services: Services
    organization_id: str
    volume_id: str

    def files(self, *, write: bool) -> AbstractAsyncContextManager[Files]:
        return self.services.volume_files.open(self.organization_id, self.volume_id, write=write)


async def check_token(request: Request) -> None:
    services: Services = request.app.state.services
    volume_id = request.scope["path"].removeprefix(f"/{ROOT}/").partition("/")[0]
    token = (bearer(request.headers) or "").removeprefix(TOKEN_PREFIX)
    if not (key_ids := await services.tokens.accept(token_subject(volume_id), token)):
        raise UnauthorizedError(
            "send the volume's token as a bearer; if the API key that got the token was revoked, "
            "connect to the volume again with another"
        )
    set_actor("volume_token", key_ids[0])


async def _volume_call(volume_id: str, request: Request) -> VolumeCall:
    services: Services = request.app.state.services
    owner = await services.volumes.owner_of(volume_id)
    await services.rate_limiter.count_without_key(owner)
    return VolumeCall(services, owner, volume_id)


Volume = Annotated[VolumeCall, Depends(_volume_call)]


@router.get("/file")
async def read_file(volume: Volume, query: Annotated[Target, Query()]) -> Response:
    read = partial(volume.services.volume_files.download, volume.organization_id, volume.volume_id)
    return await download_response(read, Download(query.path))


@router.put("/file", status_code=201)
async def write_file(
    volume: Volume, query: Annotated[Creation, Query()], request: Request
) -> Message:
    async with volume.files(write=True) as files:
        await _check_may_create(files, query)
        upload = Upload(query.path, parents=query.force, mode=query.mode)
        await files.upload(upload, request.stream(), None)
        return await query.apply(files, query.path)


@router.get("/dir")
async def list_directory(volume: Volume, query: Annotated[Listing, Query()]) -> list[Message]:
    async with volume.files(write=False) as files:
        return list(map(_entry, await files.entries(query.path, None, query.depth, detailed=True)))


@router.post("/dir", status_code=201)
async def make_directory(volume: Volume, query: Annotated[Creation, Query()]) -> Message:
    async with volume.files(write=True) as files:
        await _check_may_create(files, query)
        await files.mkdir(query.path, None, None, parents=query.force)
        return await query.apply(files, query.path)


@router.get("/path")
async def stat(volume: Volume, query: Annotated[Target, Query()]) -> Message:
    async with volume.files(write=False) as files:
        return _entry(await files.stat(query.path, None, detailed=True))


@router.patch("/path")
async def set_permissions(
    volume: Volume, query: Annotated[Target, Query()], body: Permissions
) -> Message:
    async with volume.files(write=True) as files:
        return await body.apply(files, query.path)


@router.delete("/path", status_code=204)
async def remove(volume: Volume, query: Annotated[Target, Query()]) -> None:
    async with volume.files(write=True) as files:
        await files.stat(query.path, None)  # Here a missing path is an error.
        await files.remove(query.path, None, None, recursive=True)


async def _check_may_create(files: Files, query: Creation) -> None:
    if query.force:
        return
    try:
        await files.stat(query.path, None)
    except NotFoundError:
        return
    raise ConflictError(f"{query.path} exists; pass force to go on anyway")


def _entry(entry: FileEntry) -> Message:
    details, modified = entry.details, entry.modified_at
    target = {"target": entry.symlink_target} if entry.symlink_target else {}
    return target | {
        "name": entry.name,
        "type": "unknown" if entry.file_type == "other" else entry.file_type,
        "path": entry.path,
        "size": entry.size_bytes,
        "mode": entry.mode,
        "uid": entry.owner_uid,
        "gid": entry.owner_gid,
        "atime": to_time((details and details.accessed_at) or modified),
        "mtime": to_time(modified),
        "ctime": to_time((details and details.changed_at) or modified),
    }
