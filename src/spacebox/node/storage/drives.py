"""A sandbox's drives. Each is a file in its directory that has the drive's name."""

from pathlib import Path

from spacebox.images.templates import IMAGE
from spacebox.model.sandbox.spec import MAX_MOUNTS, Shape
from spacebox.runtime.base import Drive, InstanceSpec

DISK = "disk"
# A guest has all of these or none, so that one extra base snapshot serves any datasets.
DATASET_DRIVES = tuple(f"dataset{number}" for number in range(MAX_MOUNTS))


def disk_in(directory: Path) -> Drive:
    return Drive(DISK, directory / DISK, writable=True)


def instance_spec(directory: Path, shape: Shape, *, datasets: bool) -> InstanceSpec:
    extra_drives = DATASET_DRIVES if datasets else ()
    return InstanceSpec(
        name=directory.name,
        directory=directory,
        shape=shape,
        image=Drive(IMAGE, directory / IMAGE),
        disk=disk_in(directory),
        extra_drives=tuple(Drive(name, directory / name) for name in extra_drives),
    )
