"""Network namespaces that have no name, and so end with the last process that holds them."""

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
_OURS = "/proc/thread-self/ns/net"

_libc = ctypes.CDLL(None, use_errno=True)


def leave_the_hosts_network() -> None:
    """For good, with all that this process starts. It must have one thread.

    A plain user keeps their uid in a new user namespace, so a server started there is theirs too.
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
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            self.fd = os.open(_OURS, os.O_RDONLY)
            _bring_up_loopback()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """For this thread, and the threads and processes that it starts meanwhile."""
        with _returning():
            _check(_libc.setns(self.fd, _CLONE_NEWNET))
            yield

    def wire_to(self, other: "Namespace") -> None:
        self.ip(f"link add wire type veth peer name wire netns /proc/self/fd/{other.fd}", to=other)

    def ip(self, *commands: str, to: "Namespace | None" = None) -> None:
        with self.entered(), _lending_net_admin():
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
    """From the `net/snmp` of a process, which counts for its whole namespace."""
    rows = snmp.read_text().splitlines()
    names, values = (row.split() for row in rows if row.startswith(f"{protocol}:"))
    return int(values[names.index(name)])


def _bring_up_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


@contextmanager
def _returning() -> Iterator[None]:
    with open(_OURS) as before:
        try:
            yield
        finally:
            _check(_libc.setns(before.fileno(), _CLONE_NEWNET))


@contextmanager
def _lending_net_admin() -> Iterator[None]:
    """Unless they are ambient, a plain user's capabilities in their namespace end at an exec."""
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
        sets[2] = inheritable  # What is not inheritable is not ambient either.
        _check(_libc.capset(header, sets))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
