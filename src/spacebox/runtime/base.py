"""The interface between a node and the runtimes that run its sandboxes.

A runtime owns its files, its checkpoint format and its jail. The node owns a sandbox's directory,
its drives, and the manifest and checksums of each checkpoint.
"""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from spacebox.model.errors import SpaceboxError
from spacebox.model.sandbox.spec import Accelerator, ResourceUsage, Shape


class InstanceError(SpaceboxError):
    """An instance failed, or refused a request."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    # Whether the CPU's virtualisation separates a guest from the host.
    hardware_isolation: bool
    # Whether many instances can start from one snapshot of a booted template.
    base_snapshots: bool
    # Whether its guests can run the steps of a template's build.
    builds: bool


@dataclass(frozen=True)
class Drive:
    name: str
    file: Path
    writable: bool = False


@dataclass(frozen=True, kw_only=True)
class InstanceSpec:
    name: str
    # Where the runtime keeps its files for this instance.
    directory: Path
    shape: Shape
    # The guest's root filesystem is `disk` layered over `image`.
    image: Drive
    disk: Drive
    # The guest mounts these by name, when it is told to.
    extra_drives: tuple[Drive, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The names of a runtime's files, for the node to verify, link and remove but never to read."""

    # The files of the host's system image that an instance starts from. A disk boots with any
    # version of them, so the host's current ones will do.
    system: tuple[str, ...]
    # The system files that a running guest keeps reading, and so may have cached.
    mounted: tuple[str, ...]
    # The files of a base snapshot, apart from its disk. `prepare` links them by the same names.
    base: tuple[str, ...]
    # The files of a checkpoint that other checkpoints share by hard links. An instance keeps them
    # in its directory too. Any other file of a checkpoint is that checkpoint's own.
    shared: tuple[str, ...]
    # Files that are of no use once the instance has ended.
    scratch: tuple[str, ...]
    # The scratch file that names the instance's processes, which a copy must never hold.
    processes: str


class NetworkNamespace(Protocol):
    @property
    def id(self) -> str:
        """Unique on this host, and the same after the server restarts."""

    def listen(self) -> list[int]:
        """Open the sockets that receive all of its TCP and DNS. Blocks, and raises HostError."""


class InstanceProcesses(Protocol):
    """What can be done to an instance without knowing which runtime started it."""

    @property
    def directory(self) -> Path: ...

    @property
    def is_alive(self) -> bool: ...

    @property
    def predates_host_boot(self) -> bool: ...

    async def wait(self) -> None:
        """Return once it has ended."""

    async def destroy(self) -> None:
        """End it and free what it held. Safe to repeat."""

    def set_frozen(self, frozen: bool) -> bool:
        """Stop or continue it without its cooperation. Returns whether it was there."""

    def with_console(self, problem: str) -> str:
        """Append the end of a destroyed instance's console to an error message."""


class Instance(InstanceProcesses, Protocol):
    """One running guest. It holds nothing open, so it needs no closing."""

    @property
    def network_namespace(self) -> NetworkNamespace: ...

    @property
    def kernel_release(self) -> str | None:
        """What `uname -r` prints in it. The guest is not asked."""

    @property
    def pauses_when_disk_full(self) -> bool:
        """Whether it pauses itself when the host refuses a write, and retries that on `resume`.

        Otherwise the guest gets an I/O error, so the node must pause it before the disk is full.
        """

    async def is_blocked_on_disk(self) -> bool:
        """Whether it has paused itself because a write was refused."""

    async def connect(self) -> socket.socket:
        """Open a byte stream to the agent. It may close at once while the guest still boots."""

    async def pause(self) -> None: ...

    async def resume(self) -> None: ...

    async def is_paused(self) -> bool: ...

    async def checkpoint(self, shape: Shape, folder: Path) -> list[str]:
        """Save a paused instance, without its drives, and return the names of the saved files.

        It can be resumed afterwards, but needs a new stream to its agent.
        """

    async def save_base(self, disk: Drive, folder: Path) -> None:
        """Save an instance that was booted `for_base`, with its disk. It can't run again."""

    async def grow(self, spec: InstanceSpec, drive: Drive) -> None:
        """Let it use all of a writable drive, whose file has just been extended."""

    def limit_vcpus(self, count: int) -> bool:
        """Give it the time of this many vCPUs, up to those it has. Returns False if it can't."""

    def move(self, directory: Path) -> Self:
        """Rename its directory. Raises OSError, and then nothing has changed."""

    def usage(self) -> ResourceUsage:
        """Measure it on the host, without asking the guest."""

    def has_own_seccomp_filter(self) -> bool:
        """Whether the runtime's program has added a filter to that of its jail."""


@dataclass(frozen=True, kw_only=True)
class Driver:
    """The part of a runtime that needs no images, settings or installed program.

    It serves for what an earlier server left, perhaps with another runtime than the current one.
    """

    layout: Layout
    # Finds the instance that was started in a directory, whether or not it still runs.
    adopt: Callable[[Path], Instance | None]
    # Turns a checkpoint into one whose memory many instances can share, and returns the names of
    # its files. Blocks.
    flatten: Callable[[Path], list[str]]


class Runtime(Protocol):
    """Starts instances on this host."""

    @property
    def name(self) -> str: ...

    @property
    def accelerator(self) -> Accelerator:
        """How it runs a guest's code, as shown to users."""

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def overhead_mib(self) -> int:
        """The memory that an instance needs in addition to its guest's."""

    @property
    def fingerprint(self) -> Sequence[str]:
        """Equal between two runtimes only if one can start from the other's base snapshots."""

    @property
    def compatibility(self) -> dict[str, str]:
        """What must be equal for `restore` to work. Keep it minimal: a mismatch loses memory."""

    def prepare(self, spec: InstanceSpec, system: Path, base: Path | None) -> None:
        """Put a new instance's own files in its directory, and make its disk. Blocks.

        `system` is the system image's folder. Without a base snapshot, the disk is empty.
        """

    def format_disk(self, path: Path, size_mib: int) -> None:
        """Make a sparse file with an empty filesystem, for a disk or a volume. Blocks."""

    async def boot(self, spec: InstanceSpec, *, for_base: bool = False) -> Instance: ...

    async def start_from_base(self, spec: InstanceSpec) -> Instance:
        """Start from the base snapshot that `prepare` was given. Returns once the guest runs."""

    async def restore(self, spec: InstanceSpec, folder: Path) -> Instance:
        """Load what `Instance.checkpoint` saved in `folder`. The instance is left paused."""

    def trim(self) -> None:
        """Free those of its caches that have grown large."""

    def close(self) -> None:
        """Free its caches. Instances keep running."""
