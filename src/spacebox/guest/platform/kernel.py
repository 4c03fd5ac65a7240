"""Sets up what programs expect of the kernel: its filesystems, devices, limits and modules."""

import os
import resource
import stat
from contextlib import suppress

from ..linux import MS_NODEV, MS_NOSUID, mount
from ..small_files import overwrite, read

_SYSCTLS = {
    # Docker sets these in each container.
    "net/ipv4/ip_unprivileged_port_start": "0",
    "net/ipv4/ping_group_range": "0 2147483647",
    # A container has its host's values of these. A small guest's own would be far lower.
    "fs/file-max": str(2**63 - 1),
    "fs/inotify/max_user_instances": "1024",
    "fs/inotify/max_user_watches": "524288",
    "vm/max_map_count": "1048576",
}
_DEVICE_LINKS = {
    "core": "/proc/kcore",
    "fd": "/proc/self/fd",
    **{name: f"/proc/self/fd/{fd}" for fd, name in enumerate(("stdin", "stdout", "stderr"))},
}
_DEVICES_FOR_ANY_USER = ("fuse", "net/tun")


def setting(name: str) -> str:
    """Read a setting of the kernel's command line or the initrd. Both arrive as variables."""
    return os.environ[f"spacebox_{name}"]


def mount_filesystems() -> None:
    safe = MS_NOSUID | MS_NODEV
    mount("proc", "/proc", "proc", safe)
    mount("sysfs", "/sys", "sysfs", safe)
    mount("devpts", "/dev/pts", "devpts", MS_NOSUID, "gid=5,mode=620,ptmxmode=666")
    mount("tmpfs", "/dev/shm", "tmpfs", safe, "mode=1777")
    with suppress(OSError):  # An operator's kernel may lack it.
        mount("mqueue", "/dev/mqueue", "mqueue", safe)
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, f"/dev/{name}")


def set_defaults() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 1048576))
    # Each command has its own process limit. One per user would let a fork bomb stop them all.
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    for name, value in _SYSCTLS.items():
        _set_sysctl(name, value)


class Modules:
    """The kernel's modules. They stay on the tools drive, with a `modprobe` of their own."""

    def __init__(self) -> None:
        """Call this before leaving the tools drive."""
        # The kernel runs its helper in the sandbox's root, where only /proc leads back here.
        home = f"/proc/1/fd/{os.open('/modules', os.O_DIRECTORY)}"
        script = f'#!{home}/busybox sh\nexec {home}/busybox chroot {home} /busybox modprobe "$@"\n'
        overwrite("/mnt/modprobe", script.encode())
        os.chmod("/mnt/modprobe", 0o700)
        self._helper = f"/proc/1/fd/{os.open('/mnt', os.O_DIRECTORY)}/modprobe"
        self.directory = f"{home}/lib/modules/{os.uname().release}"

    def load_on_demand(self) -> None:
        _set_sysctl("kernel/modprobe", self._helper)
        # Opening one of these devices loads its module.
        for line in read(f"{self.directory}/modules.devname").decode().splitlines():
            if not line.startswith("#"):
                _make_device(*line.split()[1:])
        for name in _DEVICES_FOR_ANY_USER:
            with suppress(FileNotFoundError):
                os.chmod(f"/dev/{name}", 0o666)


def _make_device(name: str, numbers: str) -> None:
    """`numbers` is as depmod writes it, such as `c10:229`."""
    kind = stat.S_IFCHR if numbers[0] == "c" else stat.S_IFBLK
    os.makedirs(os.path.dirname(path := f"/dev/{name}"), exist_ok=True)
    with suppress(FileExistsError):
        os.mknod(path, kind | 0o600, os.makedev(*map(int, numbers[1:].split(":"))))


def _set_sysctl(name: str, value: str) -> None:
    with suppress(OSError):  # An operator's kernel may lack it.
        overwrite(f"/proc/sys/{name}", value.encode(), truncate=False)
