"""Routes for volumes. They have SPACE's shapes, with names, clones and sizes in MiB added."""

import math
from datetime import datetime
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from spacebox.api.common.context import Context, to_time
from spacebox.api.common.mounts import VolumeName, VolumeReference
from spacebox.api.native import views
from spacebox.api.native.views import omitted
from spacebox.api.native.volumes.bodies import VolumeSize, VolumeType
from spacebox.model import volumes
from spacebox.model.errors import InvalidRequestError
from spacebox.model.ids import check_uuid
from spacebox.model.sandbox.lifecycle import State

router = APIRouter(prefix="/v1/volumes", tags=["volumes"])

_PAGE = 100
_HOLDERS_SHOWN = 100
VolumeState = Literal["provisioning", "available", "attached", "deleting", "deleted"]
_STATES: dict[str, VolumeState] = {
    "creating": "provisioning",
    "deleting": "deleting",
    "deleted": "deleted",
}


class CreateVolume(VolumeSize):
    name: VolumeName | None = Field(default=None, description="By default, its id.")
    type: VolumeType | None = None
    from_volume: VolumeReference | None = Field(default=None, description="A volume to clone.")


class Holder(BaseModel):
    sandbox_id: str
    sandbox_state: State
    mount: str
    permissions: volumes.Permissions


class Volume(BaseModel):
    volume_id: str
    name: str
    type: VolumeType = "ebs"
    state: VolumeState
    size_mib: int
    size_gib: int = Field(description="Rounded up.")
    used_bytes: int = Field(description="On the host's disk, when a writer last released it.")
    holders: list[Holder] = Field(description=f"The first {_HOLDERS_SHOWN}.")
    holder_count: int
    # These repeat the first holder.
    sandbox_id: str | None = omitted()
    mount: str | None = omitted()
    permissions: volumes.Permissions | None = omitted()
    retained: Literal[True] = True
    delete_requested: bool
    writes_lost_since: datetime | None = Field(
        description="When a writer's node was last lost, so were the writes from this time on."
    )
    writes_lost_until: datetime | None = Field(description="When that node was given up.")
    released_at: datetime | None
    created_at: datetime

    @classmethod
    def of(cls, volume: volumes.Volume, held_by: list[volumes.Holder]) -> Self:
        holders = [
            Holder(
                sandbox_id=e.sandbox_id,
                sandbox_state=e.state,
                mount=e.path,
                permissions=volumes.PERMISSIONS[e.mode],
            )
            for e in held_by
            if not e.internal
        ]
        first = holders[0].model_dump(exclude={"sandbox_state"}) if holders else {}
        return cls(
            volume_id=volume.id,
            name=volume.name,
            state=_STATES.get(volume.state) or ("attached" if held_by else "available"),
            size_mib=volume.size_mib,
            size_gib=math.ceil(volume.size_mib / 1024),
            used_bytes=volume.used_bytes,
            holders=holders[:_HOLDERS_SHOWN],
            holder_count=len(holders),
            **first,
            delete_requested=not volume.exists,
            writes_lost_since=_time_or_none(volume.writes_lost_since),
            writes_lost_until=_time_or_none(volume.writes_lost_until),
            released_at=_time_or_none(volume.released_at),
            created_at=to_time(volume.created_at),
        )


def _time_or_none(seconds: float | None) -> datetime | None:
    return to_time(seconds) if seconds else None


class VolumePage(BaseModel):
    volumes: list[Volume]
    next_after: str | None


@router.post("", status_code=202, operation_id="createVolume")
async def create_volume(body: CreateVolume, call: Context) -> views.Operation:
    """The operation has ended by the time that this answers. Its `target_id` is the volume's id."""
    service, owner, key = call.services.volumes, call.organization_id, call.idempotency_key(body)
    if body.from_volume:
        return views.Operation.of(
            await service.clone(owner, body.from_volume, body.name, body.mib, key)
        )
    return views.Operation.of(await service.create(owner, body.name, body.mib, key))


@router.get("", operation_id="listVolumes")
async def list_volumes(
    call: Context,
    after: Annotated[str | None, Query(description="The last page's `next_after`.")] = None,
) -> VolumePage:
    after = check_uuid(after, "after") if after else None
    found = [
        Volume.of(*each)
        for each in await call.services.volumes.page(call.organization_id, after, _PAGE)
    ]
    return VolumePage(
        volumes=found, next_after=found[-1].volume_id if len(found) == _PAGE else None
    )


@router.get("/{volume}", operation_id="getVolume")
async def get_volume(volume: VolumeReference, call: Context) -> Volume:
    return Volume.of(*await call.services.volumes.get(call.organization_id, volume))


@router.patch("/{volume}", status_code=202, operation_id="resizeVolume")
async def resize_volume(
    volume: VolumeReference, body: VolumeSize, call: Context
) -> views.Operation:
    if body.mib is None:
        raise InvalidRequestError("give size_mib or size_gib", field="size_mib")
    service, key = call.services.volumes, call.idempotency_key(body)
    return views.Operation.of(await service.resize(call.organization_id, volume, body.mib, key))


@router.delete("/{volume}", status_code=202, operation_id="deleteVolume")
async def delete_volume(volume: VolumeReference, call: Context) -> views.Operation:
    service = call.services.volumes
    return views.Operation.of(
        await service.delete(call.organization_id, volume, call.idempotency_key())
    )
