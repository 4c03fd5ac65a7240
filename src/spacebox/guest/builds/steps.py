"""The surroundings of one RUN step: its mounts, and its network.

The host fills a mount's storage by ordinary uploads. It is under /dev, which reaches no layer.
"""

import os
from contextlib import suppress

from .. import linux
from ..files import trees
from ..requests import Header

STORAGE = "/dev/.spacebox-build"
# Under it, on the writable disk. What is elsewhere under it stays in memory.
ON_DISK = f"{STORAGE}/disk"

_CLONE_NEWNET = 0x4000_0000


class StepEnvironment:
    def __init__(self, scratch: int) -> None:
        self._scratch = scratch
        # A descriptor of each mount, since the step may rename a directory above it.
        self._mounted: list[int] = []
        # The mount points, and the directories above them, that were made for this step.
        self._made: list[str] = []
        self._own_network: int | None = None

    def open_storage(self, _: Header) -> None:
        if not os.path.isdir(ON_DISK):
            os.mkdir(STORAGE, 0o700)
            os.mkdir("mounts", dir_fd=self._scratch)
            linux.mount(f"/proc/self/fd/{self._scratch}/mounts", ON_DISK, flags=linux.MS_BIND)

    def mount(self, args: Header) -> None:
        """Mount `source`, or with none a new tmpfs."""
        source, target = args["source"], os.path.realpath(args["target"])
        self._make_mount_point(target, is_file=bool(source) and not os.path.isdir(source))
        if source:
            linux.mount(source, target, flags=linux.MS_BIND)
        else:
            linux.mount("tmpfs", target, "tmpfs", options=f"size={args['size'] or '50%'}")
        self._mounted.append(os.open(target, os.O_PATH))
        if args["read_only"]:
            linux.mount("", target, flags=linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY)

    def go_offline(self, _: Header) -> None:
        """Move this thread, which starts commands, to a network that has only loopback."""
        self._own_network = os.open("/proc/self/ns/net", os.O_RDONLY)
        linux.unshare(_CLONE_NEWNET)
        linux.bring_up_loopback()

    def end(self, _: Header) -> None:
        if self._own_network is not None:
            linux.enter_namespace(self._own_network)
            os.close(self._own_network)
            self._own_network = None
        while self._mounted:
            mounted = self._mounted.pop()
            with suppress(OSError):  # The step may have unmounted it.
                linux.unmount(f"/proc/self/fd/{mounted}")
            os.close(mounted)
        while self._made:
            with suppress(OSError):  # The step has put something of its own in it.
                (os.rmdir if os.path.isdir(path := self._made.pop()) else os.unlink)(path)

    def _make_mount_point(self, target: str, *, is_file: bool) -> None:
        missing, path = [], target
        while not os.path.lexists(path):
            missing.append(path)
            path = os.path.dirname(path)
        trees.make_directories(os.path.dirname(target) if is_file else target)
        if is_file and missing:
            os.close(os.open(target, os.O_CREAT, 0o644))
        self._made += reversed(missing)
