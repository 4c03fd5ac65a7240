"""What every VMM offers. Nothing above this package asks which one it has."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from spacebox.host.isolation.jail import Jail
from spacebox.model.errors import SpaceboxError
from spacebox.model.sandbox.spec import MAX_MOUNTS, Accelerator, Shape
from spacebox.runtime.microvm.pages import Changes

# The files in a VM's directory. Each has the same name in every jail, under /vm.
BOOT_FILES = ("kernel", "initrd", "tools", "template")
# A VM has all of these or none, so that one more base snapshot serves any datasets.
DATASET_DRIVES = tuple(f"dataset{number}" for number in range(MAX_MOUNTS))
DISK = "disk"
MEMORY = "memory"
DEVICES = "devices"
# In a saved instant: how the memory differs from MEMORY.
PAGES = "pages"
# What a VMM writes when it is captured. They end with it.
STATE, DIRTY, MERGED = SCRATCH = ("state", "dirty", "merged")

# Saved memory fits only the same devices at the same addresses. Change this when they change.
DEVICE_LAYOUT = "1"


def dataset_drives(directory: Path) -> tuple[str, ...]:
    return DATASET_DRIVES if (directory / DATASET_DRIVES[0]).exists() else ()


def boot_files(directory: Path) -> tuple[str, ...]:
    """The read-only files of a VM or a snapshot."""
    return *BOOT_FILES, *dataset_drives(directory)


class VmError(SpaceboxError):
    """The VMM failed or refused."""


@dataclass(frozen=True)
class VmSpec:
    """`directory` holds `boot_files` and DISK; for a restore, MEMORY and DEVICES too."""

    name: str
    directory: Path
    shape: Shape

    @property
    def datasets(self) -> tuple[str, ...]:
        return dataset_drives(self.directory)


class Machine(Protocol):
    """A VM in its jail. Holds nothing open, so it needs no closing."""

    @property
    def jail(self) -> Jail: ...

    async def connect(self) -> socket.socket:
        """A new byte stream to the agent. It may close at once while the guest still boots."""

    async def pause(self) -> None: ...

    async def resume(self) -> None: ...

    async def is_paused(self) -> bool: ...

    @property
    def stops_when_full(self) -> bool:
        """Whether it pauses itself at a write that the host refuses, and repeats that at `resume`.

        Otherwise its guest gets an I/O error, so it must be paused before the disk is full.
        """

    async def is_out_of_room(self) -> bool:
        """Whether it has paused itself so."""

    async def capture(self, memory_bytes: int) -> Changes:
        """Write a paused VM's devices to STATE. It can run on, but needs a new stream to its agent.

        The result covers all that differs from MEMORY, or from zeros if there is none.
        """

    async def save_base(self) -> None:
        """Stop a VM booted `for_base` for good, and write MEMORY and DEVICES to its directory."""


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def accelerator(self) -> Accelerator: ...

    @property
    def overhead_mib(self) -> int:
        """The memory that the VMM needs beside the guest's."""

    @property
    def fingerprint(self) -> Sequence[str]:
        """Equal between two runtimes only if one can restore the other's snapshots."""

    @property
    def compatibility(self) -> dict[str, str]:
        """All that must be equal for `load` to work, and no more: a miss costs a user's memory."""

    async def boot(self, vm: VmSpec, *, for_base: bool = False) -> Machine: ...

    async def restore(self, vm: VmSpec) -> Machine:
        """Return once the guest runs. MEMORY is shared copy-on-write, and never changed."""

    async def load(self, vm: VmSpec, saved: Path) -> Machine:
        """Paused, with MEMORY changed by the PAGES in `saved`, and with the DEVICES in there."""

    def trim(self) -> None:
        """Free the part of what is cached that has grown costly."""

    def close(self) -> None:
        """Free what is cached. VMs run on."""
