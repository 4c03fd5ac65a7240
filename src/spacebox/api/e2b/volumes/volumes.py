"""E2B's routes that create, list and delete volumes."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from spacebox.api.common.context import Call, Context
from spacebox.api.common.mounts import VolumeName, VolumeReference
from spacebox.api.e2b.envd.connect import Message
from spacebox.api.e2b.envd.context import CamelModel
from spacebox.control.volumes.service import MAX_VOLUMES
from spacebox.model.errors import ConflictError, InvalidRequestError, NotFoundError
from spacebox.model.volumes import Volume

router = APIRouter(prefix="/volumes")

TOKEN_PREFIX = "vat_"


class NewVolume(CamelModel):
    name: Annotated[VolumeName, Field(pattern=r"^[A-Za-z0-9_-]+$")]


def token_subject(volume_id: str) -> str:
    return f"token volume {volume_id}"


@router.post("", status_code=201)
async def create(body: NewVolume, call: Context) -> Message:
    key = call.idempotency_key(body)
    try:
        operation = await call.services.volumes.create(call.organization_id, body.name, None, key)
    except ConflictError as error:  # E2B answers 400.
        raise InvalidRequestError(error.message, **error.details) from None
    return await get(operation.target_id, call)


@router.get("")
async def list_volumes(call: Context) -> list[Message]:
    found = await call.services.volumes.page(call.organization_id, None, MAX_VOLUMES)
    return [_listed(volume) for volume, _ in found]


@router.get("/{volume}")
async def get(volume: VolumeReference, call: Context) -> Message:
    found, _ = await call.services.volumes.get(call.organization_id, volume)
    if not found.exists:
        raise NotFoundError("the volume was deleted", resource="volume")
    return _listed(found) | {"token": _token(call, found)}


@router.delete("/{volume}", status_code=204)
async def delete(volume: VolumeReference, call: Context) -> None:
    await call.services.volumes.delete(call.organization_id, volume, None)


def _listed(volume: Volume) -> Message:
    return {"volumeID": volume.id, "name": volume.name}


def _token(call: Call, volume: Volume) -> str:
    return TOKEN_PREFIX + call.services.tokens.sign(token_subject(volume.id), call.caller.key_id)
