"""A sandbox's drives. Each is a file in its directory that has the drive's name.

Datasets and volumes are extra drives. A base snapshot is taken with blank ones that are larger than
any real one, and a restore puts the real files at the same paths. So one base serves them all: the
guest's filesystem never reads past a drive's true size.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from spacebox.host import files
from spacebox.host.disk import space
from spacebox.images.templates import IMAGE
from spacebox.model.sandbox.spec import (
    MAX_MOUNT_MIB,
    MAX_MOUNTS,
    MIB,
    Mount,
    Shape,
    VolumeMount,
    VolumeMounts,
)
from spacebox.runtime.base import Drive, InstanceSpec

DISK = "disk"
# For datasets, and then for `ro` and `cow` volumes. A guest has all of these or none.
READ_ONLY_DRIVES = tuple(f"dataset{number}" for number in range(MAX_MOUNTS))
# For `rw` volumes. A guest has only those that it needs.
WRITABLE_DRIVES = tuple(f"volume{number}" for number in range(MAX_MOUNTS))
DISKS = (DISK, *WRITABLE_DRIVES)

_UNUSED_BYTES = 4096

# The names of an instance's extra drives, in order.
ExtraDrives = tuple[str, ...]
# By drive, the file to link.
Sources = Mapping[str, Path]


@dataclass(frozen=True)
class Mounts:
    """Assigns a sandbox's datasets and volumes to drives."""

    datasets: tuple[Mount, ...] = ()
    volumes: VolumeMounts = ()

    @property
    def dataset_drives(self) -> dict[str, Mount]:
        return dict(zip(READ_ONLY_DRIVES, self.datasets, strict=False))

    @property
    def volume_drives(self) -> dict[str, VolumeMount]:
        """In the order of `volumes`."""
        writable, read_only = iter(WRITABLE_DRIVES), iter(READ_ONLY_DRIVES[len(self.datasets) :])
        return {next(writable if each.writes else read_only): each for each in self.volumes}

    @property
    def writable(self) -> ExtraDrives:
        return WRITABLE_DRIVES[: sum(each.writes for each in self.volumes)]

    @property
    def read_only(self) -> ExtraDrives:
        is_needed = self.datasets or len(self.volumes) > len(self.writable)
        return READ_ONLY_DRIVES if is_needed else ()

    @property
    def drives(self) -> ExtraDrives:
        return self.read_only + self.writable


def disk_in(directory: Path) -> Drive:
    return Drive(DISK, directory / DISK, writable=True)


def disks_in(directory: Path) -> list[str]:
    """The names of the files in a sandbox's directory, or a snapshot's, that its guest writes."""
    return [DISK, *(name for name in WRITABLE_DRIVES if (directory / name).exists())]


def written_bytes(directory: Path) -> int:
    return sum(space.allocated(directory / name) for name in disks_in(directory))


def instance_spec(directory: Path, shape: Shape, extra: ExtraDrives = ()) -> InstanceSpec:
    return InstanceSpec(
        name=directory.name,
        directory=directory,
        shape=shape,
        image=Drive(IMAGE, directory / IMAGE),
        disk=disk_in(directory),
        extra_drives=tuple(Drive(name, directory / name, name in DISKS) for name in extra),
    )


def lay_out(spec: InstanceSpec, sources: Sources, *, for_base: bool = False) -> None:
    """Link its extra drives. Those with no source are blank."""
    for drive in spec.extra_drives:
        if source := sources.get(drive.name):
            files.link_or_copy(source, drive.file)
        else:
            make_blank(drive.file, MAX_MOUNT_MIB * MIB if for_base else _UNUSED_BYTES)


def make_blank(path: Path, size: int = _UNUSED_BYTES) -> None:
    files.create_sparse(path, size)
    path.chmod(0o644 if path.name in DISKS else 0o444)
