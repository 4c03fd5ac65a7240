"""The guest's interfaces. Every guest has the same address, and the gateway as its resolver."""

import fcntl
import os
import socket
import struct
from contextlib import suppress

from ..small_files import overwrite

_SIOCADDRT, _SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x890B, 0x8914, 0x8916, 0x891C
_IFF_UP = 1
_RTF_UP_GATEWAY = 3


def bring_up(setting: str) -> None:
    """`setting` is "ADDRESS,NETMASK,GATEWAY", or "none"."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        if setting == "none":
            return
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
        anywhere = _sockaddr("0.0.0.0")
        route = struct.pack(
            "8x16s16s16sH62x", anywhere, _sockaddr(gateway), anywhere, _RTF_UP_GATEWAY
        )
        fcntl.ioctl(any_socket, _SIOCADDRT, route)
    with suppress(OSError):  # A full disk must not keep the sandbox from starting.
        if os.path.islink("/etc/resolv.conf"):
            os.unlink("/etc/resolv.conf")
        overwrite("/etc/resolv.conf", f"nameserver {gateway}\n".encode())


def _sockaddr(address: str) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton(address))
