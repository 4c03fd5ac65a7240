"""Builds the guest's root, the template under the writable disk, and moves into it."""

import os
import resource
import shutil
from contextlib import suppress

from ..linux import MS_MOVE, MS_NOATIME, MS_NODEV, MS_NOSUID, MS_RDONLY, mount


def setting(name: str) -> str:
    """From the kernel's command line or the initrd, both of which reach us as the environment."""
    return os.environ[f"spacebox_{name}"]


def enter_root() -> int:
    """Returns a directory on the writable disk that is outside the root, for our own files.

    The tools drive is out of reach afterwards, so nothing may be imported later. In return, no
    command can break the agent by deleting files.
    """
    mount("tmpfs", "/mnt", "tmpfs")
    mount(setting("template"), "/mnt/template", "squashfs", MS_RDONLY)
    # Zeroing the inode tables would fill the sparse file on the host.
    mount(setting("disk"), "/mnt/disk", "ext4", MS_NOATIME, "noinit_itable,discard")
    shutil.rmtree("/mnt/disk/scratch", ignore_errors=True)
    for name in ("upper", "work", "scratch"):
        os.makedirs(f"/mnt/disk/{name}", exist_ok=True)
    scratch = os.open("/mnt/disk/scratch", os.O_DIRECTORY)
    layers = "lowerdir=/mnt/template,upperdir=/mnt/disk/upper,workdir=/mnt/disk/work"
    mount("overlay", "/mnt/root", "overlay", MS_NOATIME, f"{layers},redirect_dir=on")
    mount("/dev", "/mnt/root/dev", flags=MS_MOVE)
    os.chdir("/mnt/root")
    mount(".", "/", flags=MS_MOVE)
    os.chroot(".")
    os.chdir("/")
    _mount_kernel_filesystems()
    _tune()
    return scratch


def _mount_kernel_filesystems() -> None:
    safe = MS_NOSUID | MS_NODEV
    mount("proc", "/proc", "proc", safe)
    mount("sysfs", "/sys", "sysfs", safe)
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", safe, "favordynmods")
    mount("devpts", "/dev/pts", "devpts", MS_NOSUID, "gid=5,mode=620,ptmxmode=666")
    mount("tmpfs", "/dev/shm", "tmpfs", safe, "mode=1777")
    for name, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
        os.symlink(f"/proc/self/fd{target}", f"/dev/{name}")
    for directory in ("/tmp", "/etc"):
        with suppress(FileExistsError):
            os.mkdir(directory)
            os.chmod(directory, 0o1777 if directory == "/tmp" else 0o755)


def _tune() -> None:
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 1048576))
    # Commands are limited one by one. A limit per user would let one fork bomb stop them all.
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY,) * 2)
