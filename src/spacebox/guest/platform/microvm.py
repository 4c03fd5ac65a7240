"""The platform of a microVM, where the agent is the first process of a kernel of its own."""

import fcntl
import os
import resource
import select
import shutil
import socket
import struct
import time
from contextlib import suppress

from ..linux import mount
from ..loop import Loop
from . import Network, OnConnect, Platform
from .cgroups import Cgroups

_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOATIME, _MS_MOVE = 1, 2, 4, 1024, 8192
_SIOCADDRT, _SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x890B, 0x8914, 0x8916, 0x891C
_IFF_UP, _RTF_UP_GATEWAY = 1, 3
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x4008_5203, 0x5207


def start() -> Platform:
    root = _OverlayRoot()
    _mount_kernel_filesystems()
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 1048576))
    # Each command has its own process limit. One per user would let a fork bomb stop them all.
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    kind, _, port = _setting("link").partition(":")  # "serial" or "vsock:PORT"
    transport = _Vsock(int(port)) if kind == "vsock" else _SerialPort()
    return Platform(root=root, transport=transport, identity=_KernelIdentity(), groups=Cgroups())


def _setting(name: str) -> str:
    """Read a setting of the kernel's command line or the initrd. Both arrive as variables."""
    return os.environ[f"spacebox_{name}"]


class _OverlayRoot:
    """Mounts the writable disk over the template, and makes that the root directory."""

    def __init__(self) -> None:
        mount("tmpfs", "/mnt", "tmpfs")
        mount(_setting("template"), "/mnt/template", "squashfs", _MS_RDONLY)
        # Zeroing the inode tables would fill the sparse file on the host.
        mount(_setting("disk"), "/mnt/disk", "ext4", _MS_NOATIME, "noinit_itable,discard")
        shutil.rmtree("/mnt/disk/scratch", ignore_errors=True)
        for name in ("upper", "work", "scratch"):
            os.makedirs(f"/mnt/disk/{name}", exist_ok=True)
        self.scratch = os.open("/mnt/disk/scratch", os.O_DIRECTORY)
        layers = "lowerdir=/mnt/template,upperdir=/mnt/disk/upper,workdir=/mnt/disk/work"
        mount("overlay", "/mnt/root", "overlay", _MS_NOATIME, f"{layers},redirect_dir=on")
        mount("/dev", "/mnt/root/dev", flags=_MS_MOVE)
        os.chdir("/mnt/root")
        mount(".", "/", flags=_MS_MOVE)
        os.chroot(".")
        os.chdir("/")

    def upper_directory(self) -> str:
        return f"/proc/self/fd/{self.scratch}/../upper"

    def mount_dataset(self, drive: str, path: str) -> None:
        mount(_setting(drive), path, "squashfs", _MS_RDONLY | _MS_NOSUID | _MS_NODEV)


def _mount_kernel_filesystems() -> None:
    safe = _MS_NOSUID | _MS_NODEV
    mount("proc", "/proc", "proc", safe)
    mount("sysfs", "/sys", "sysfs", safe)
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", safe, "favordynmods")
    mount("devpts", "/dev/pts", "devpts", _MS_NOSUID, "gid=5,mode=620,ptmxmode=666")
    mount("tmpfs", "/dev/shm", "tmpfs", safe, "mode=1777")
    for name, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
        os.symlink(f"/proc/self/fd{target}", f"/dev/{name}")
    for directory, mode in (("/tmp", 0o1777), ("/etc", 0o755)):
        with suppress(FileExistsError):
            os.mkdir(directory)
            os.chmod(directory, mode)


class _Vsock:
    def __init__(self, port: int) -> None:
        self._port = port

    def open(self, loop: Loop, on_connect: OnConnect) -> None:
        def accept() -> None:
            connection, (peer, _) = listener.accept()
            with connection:
                if peer == socket.VMADDR_CID_HOST:
                    fd = connection.detach()
                    on_connect(fd, fd)

        listener = socket.socket(socket.AF_VSOCK)
        listener.bind((socket.VMADDR_CID_ANY, self._port))
        listener.listen()
        loop.watch(listener.fileno(), select.EPOLLIN, accept)


class _SerialPort:
    def open(self, loop: Loop, on_connect: OnConnect) -> None:
        # The host announces the virtio-serial port some time after the driver loads.
        while not (ports := [name for name in os.listdir("/dev") if name.startswith("vport")]):
            time.sleep(0.005)
        fd = os.open(f"/dev/{ports[0]}", os.O_RDWR)
        on_connect(fd, fd)


class _KernelIdentity:
    def set_up_network(self) -> Network | None:
        setting = _setting("network")  # "ADDRESS,NETMASK,GATEWAY" or "none"
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            if setting == "none":
                return None
            address, netmask, gateway = setting.split(",")
            # With no IPv6 address, a program falls back to IPv4 at once.
            with suppress(OSError), open("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "w") as file:
                file.write("1")
            for call, value in (
                (_SIOCSIFADDR, _sockaddr(address)),
                (_SIOCSIFNETMASK, _sockaddr(netmask)),
                (_SIOCSIFFLAGS, struct.pack("H", _IFF_UP)),
            ):
                fcntl.ioctl(any_socket, call, struct.pack("16s24s", b"eth0", value))
            anywhere, via = _sockaddr("0.0.0.0"), _sockaddr(gateway)
            route = struct.pack("8x16s16s16sH62x", anywhere, via, anywhere, _RTF_UP_GATEWAY)
            fcntl.ioctl(any_socket, _SIOCADDRT, route)
        return Network(address=address, gateway=gateway)

    def set_clock(self, now: float) -> None:
        time.clock_settime(time.CLOCK_REALTIME, now)

    def reseed(self, entropy: bytes) -> None:
        pool_info = struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy
        fd = os.open("/dev/urandom", os.O_WRONLY)
        try:
            fcntl.ioctl(fd, _RNDADDENTROPY, pool_info)
            fcntl.ioctl(fd, _RNDRESEEDCRNG)
        finally:
            os.close(fd)


def _sockaddr(address: str) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton(address))
