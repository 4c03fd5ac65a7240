"""Routes for a volume's files. They are a sandbox's, with paths that start at the volume's top."""

from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response

from spacebox.api.common.context import Call, Context
from spacebox.api.common.mounts import VolumeReference
from spacebox.api.native import views
from spacebox.api.native.sandboxes import files as shared
from spacebox.model.errors import InvalidRequestError
from spacebox.model.sandbox.files import SandboxFiles

router = APIRouter(prefix="/v1/volumes/{volume}/files", tags=["volumes"])


def _check_no_user(user: str | None) -> None:
    if user:
        message = "a volume has no users; new files belong to the owner of its top directory"
        raise InvalidRequestError(message, field="user")


def _files(
    call: Call, volume: str, user: str | None, *, write: bool
) -> AbstractAsyncContextManager[SandboxFiles]:
    _check_no_user(user)
    return call.services.volume_files.open(call.organization_id, volume, write=write)


@router.post(":stat", operation_id="statVolumeFile")
async def stat_file(volume: VolumeReference, body: shared.Stat, call: Context) -> shared.OneEntry:
    async with _files(call, volume, body.user, write=False) as files:
        return shared.OneEntry(entry=shared.Entry.of(await files.stat(body.path, None)))


@router.post(":list", operation_id="listVolumeFiles")
async def list_files(volume: VolumeReference, body: shared.List, call: Context) -> shared.Entries:
    async with _files(call, volume, body.user, write=False) as files:
        entries = await files.entries(body.path, None, body.depth)
    return shared.Entries(entries=list(map(shared.Entry.of, entries)))


@router.post(":mkdir", operation_id="makeVolumeDirectory")
async def make_directory(volume: VolumeReference, body: shared.Mkdir, call: Context) -> views.Ok:
    async with _files(call, volume, body.user, write=True) as files:
        await files.mkdir(body.path, None, call.idempotency_key(body), parents=body.parents)
    return views.Ok()


@router.post(":remove", operation_id="removeVolumeFile")
async def remove_file(volume: VolumeReference, body: shared.Remove, call: Context) -> views.Ok:
    async with _files(call, volume, body.user, write=True) as files:
        await files.remove(body.path, None, call.idempotency_key(body), recursive=body.recursive)
    return views.Ok()


@router.post(":rename", operation_id="renameVolumeFile")
async def rename_file(volume: VolumeReference, body: shared.Rename, call: Context) -> views.Ok:
    async with _files(call, volume, body.user, write=True) as files:
        await files.rename(body.old_path, body.new_path, None, call.idempotency_key(body))
    return views.Ok()


@router.put("", operation_id="uploadVolumeFile", openapi_extra={"requestBody": shared.BINARY})
async def upload_file(
    volume: VolumeReference, query: Annotated[shared.PutQuery, Query()], call: Context
) -> shared.BytesWritten:
    """Streams a body of any size into a file, or with `format=tar` into a directory."""
    upload = query.upload()
    async with _files(call, volume, query.user, write=True) as files:
        count = await files.upload(upload, call.request.stream(), call.idempotency_key(query))
    return shared.BytesWritten(bytes_written=count)


@router.get("", operation_id="downloadVolumeFile", responses={200: shared.BINARY})
async def download_file(
    volume: VolumeReference, query: Annotated[shared.GetQuery, Query()], call: Context
) -> Response:
    """Streams a file of any size, or a directory as tar. `format` insists on one of the two."""
    _check_no_user(query.user)
    read = partial(call.services.volume_files.download, call.organization_id, volume)
    return await shared.file_or_tar(read, query)
