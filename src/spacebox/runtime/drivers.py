"""Every driver by name, for the instances and files that are already on this host."""

from pathlib import Path

from spacebox.model.errors import FailedPreconditionError
from spacebox.runtime.base import Driver, InstanceProcesses, Layout
from spacebox.runtime.microvm import firecracker, qemu

DRIVERS: dict[str, Driver] = {firecracker.NAME: firecracker.DRIVER, qemu.NAME: qemu.DRIVER}


def named(name: str) -> Driver:
    if name not in DRIVERS:
        message = f"this release of spacebox has no runtime `{name[:80]}`"
        raise FailedPreconditionError(message, reason="snapshot_incompatible")
    return DRIVERS[name]


def layouts() -> list[Layout]:
    return [driver.layout for driver in DRIVERS.values()]


def find(directory: Path) -> InstanceProcesses | None:
    """Find the instance in a directory that may have no record to say which runtime started it."""
    for driver in DRIVERS.values():
        if instance := driver.adopt(directory):
            return instance
    return None


def find_all(parent: Path) -> list[InstanceProcesses]:
    """Find the instances in the subdirectories of `parent`."""
    return list(filter(None, map(find, parent.glob("*"))))


async def destroy(directory: Path) -> InstanceProcesses | None:
    """Destroy and return the instance in a directory, if there is one."""
    if instance := find(directory):
        await instance.destroy()
    return instance
