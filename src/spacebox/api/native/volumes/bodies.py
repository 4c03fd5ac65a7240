"""The parts of requests that describe a volume, in SPACE's spelling and in ours."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from spacebox.api.common import fields
from spacebox.api.common.mounts import MountPoint, VolumeReference
from spacebox.model.sandbox.spec import MAX_MOUNT_MIB, MIN_DISK_MIB
from spacebox.model.volumes import MODES, MountRequest, Permissions

# SPACE's name for a block device.
VolumeType = Literal["ebs"]


class VolumeSize(fields.StrictBody):
    size_mib: Annotated[int, Field(ge=MIN_DISK_MIB, le=MAX_MOUNT_MIB)] | None = None
    size_gib: Annotated[int, Field(ge=1, le=MAX_MOUNT_MIB // 1024)] | None = None

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if self.size_mib and self.size_gib:
            raise ValueError("give size_mib or size_gib, not both")
        return self

    @property
    def mib(self) -> int | None:
        return self.size_gib * 1024 if self.size_gib else self.size_mib


class MountVolume(VolumeSize):
    volume_id: VolumeReference | None = Field(
        default=None,
        description="A volume's id or name. With a size in its place, an empty volume is made for "
        "this sandbox, and is deleted with it.",
    )
    type: VolumeType | None = None
    mount: MountPoint
    permissions: Permissions = "read_write"

    @model_validator(mode="after")
    def _names_one_volume(self) -> Self:
        if bool(self.volume_id) == bool(self.mib):
            raise ValueError("give either a volume_id or a size")
        return self

    @property
    def value(self) -> MountRequest:
        mode = MODES[self.permissions]
        return MountRequest(
            path=self.mount, mode=mode, volume=self.volume_id, size_mib=self.mib or 0
        )
