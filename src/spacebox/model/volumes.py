"""Volumes: named disks that outlive the sandboxes that mount them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.spec import VolumeMode, VolumeMounts

# Only a clone is ever "creating". A "deleted" volume has no files, and its row stays for a while.
VolumeState = Literal["creating", "ready", "deleting", "deleted"]
# The API's names for the modes.
Permissions = Literal["read_write", "read_only", "copy_on_write"]
MODES: dict[Permissions, VolumeMode] = {
    "read_write": "rw",
    "read_only": "ro",
    "copy_on_write": "cow",
}
PERMISSIONS = {mode: permissions for permissions, mode in MODES.items()}


@dataclass(frozen=True, kw_only=True)
class Volume:
    id: str
    organization_id: str
    name: str
    size_mib: int
    created_at: float
    state: VolumeState = "ready"
    # It grows each time that a writer releases the volume. Version 0 is empty, and has no file.
    version: int = 0
    # Each attempt at a release stores a version of its own. This is the last that was handed out.
    issued_version: int = 0
    # As of the last release.
    used_bytes: int = 0
    released_at: float | None = None
    node_id: str | None = None
    # The last sandbox that wrote it, and the version since which no other has.
    writer_id: str | None = None
    writer_since: int = 0
    # When a writer's node was last lost, what it had written between these times went with it.
    writes_lost_since: float | None = None
    writes_lost_until: float | None = None
    deleted_at: float | None = None

    @property
    def exists(self) -> bool:
        return self.state in ("creating", "ready")


class Holder(NamedTuple):
    """A sandbox that has a volume in use."""

    sandbox_id: str
    name: str | None
    state: State
    internal: bool
    path: str
    mode: VolumeMode
    # False for a writable mount that is only being copied into a snapshot.
    writes: bool


@dataclass(frozen=True)
class VolumeRelease:
    """Asks a node to take back the volumes that a sandbox holds."""

    mounts: VolumeMounts
    # By volume id, the version under which to store each writable one.
    versions: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class MountRequest:
    path: str
    mode: VolumeMode = "rw"
    # A volume's id or name. Without one, an empty volume of `size_mib` is made for the sandbox.
    volume: str | None = None
    size_mib: int = 0
    # For a clone: the id of the volume that this one starts as a copy of.
    copy_of: str | None = None
