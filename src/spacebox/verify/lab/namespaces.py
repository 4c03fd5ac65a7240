"""Anonymous network namespaces, which disappear with the last process that holds them."""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spacebox.host import programs

_CLONE_NEWUSER, _CLONE_NEWNET = 0x1000_0000, 0x4000_0000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1
_CAPABILITIES_V3, _CAP_NET_ADMIN = 0x2008_0522, 12
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
_CURRENT_NAMESPACE = "/proc/thread-self/ns/net"

_libc = ctypes.CDLL(None, use_errno=True)


def leave_the_hosts_network() -> None:
    """Move this process, which must have one thread, to a new network namespace permanently.

    A non-root user keeps their uid in a new user namespace, so a server started there runs as them.
    """
    uid, gid = os.geteuid(), os.getegid()
    _check(_libc.unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if uid else 0)))
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    _bring_up_loopback()


class Namespace:
    def __init__(self, of_process: int | None = None) -> None:
        if of_process:
            self.fd = os.open(f"/proc/{of_process}/ns/net", os.O_RDONLY)
            return
        with _restore_namespace():
            _check(_libc.unshare(_CLONE_NEWNET))
            self.fd = os.open(_CURRENT_NAMESPACE, os.O_RDONLY)
            _bring_up_loopback()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Enter the namespace in this thread, and in the threads and processes that it starts."""
        with _restore_namespace():
            _check(_libc.setns(self.fd, _CLONE_NEWNET))
            yield

    def wire_to(self, other: "Namespace") -> None:
        self.ip(f"link add wire type veth peer name wire netns /proc/self/fd/{other.fd}", to=other)

    def ip(self, *commands: str, to: "Namespace | None" = None) -> None:
        with self.entered(), _ambient_net_admin():
            result = subprocess.run(
                [programs.require("ip"), "-batch", "-"],
                input="\n".join(commands),
                text=True,
                capture_output=True,
                pass_fds=[to.fd] if to else [],
                check=False,
            )
        if result.returncode != 0:
            raise OSError(f"ip failed: {' '.join(result.stderr.split())}")


def counter(snmp: Path, protocol: str, name: str) -> int:
    """Read a counter from a process's `net/snmp`, which covers its whole network namespace."""
    rows = snmp.read_text().splitlines()
    names, values = (row.split() for row in rows if row.startswith(f"{protocol}:"))
    return int(values[names.index(name)])


def _bring_up_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


@contextmanager
def _restore_namespace() -> Iterator[None]:
    with open(_CURRENT_NAMESPACE) as before:
        try:
            yield
        finally:
            _check(_libc.setns(before.fileno(), _CLONE_NEWNET))


@contextmanager
def _ambient_net_admin() -> Iterator[None]:
    """Make CAP_NET_ADMIN ambient: otherwise a non-root user loses it at exec."""
    if os.geteuid() == 0:
        yield
        return
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)()
    _check(_libc.capget(header, sets))
    inheritable = sets[2]
    sets[2] |= 1 << _CAP_NET_ADMIN
    _check(_libc.capset(header, sets))
    try:
        arguments = map(ctypes.c_ulong, (_PR_CAP_AMBIENT_RAISE, _CAP_NET_ADMIN, 0, 0))
        _check(_libc.prctl(_PR_CAP_AMBIENT, *arguments))
        yield
    finally:
        sets[2] = inheritable  # This also removes it from the ambient set.
        _check(_libc.capset(header, sets))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
