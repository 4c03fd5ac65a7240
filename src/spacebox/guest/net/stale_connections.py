"""Ends the TCP connections that did not survive a suspend or a fork.

A program that reads from one would wait for ever, since no peer is left to reset it. So we send
each local socket a stray SYN. The kernel answers with a challenge ACK to the other end, which
resets the connection unless it is still alive.
"""

import os
import socket
import struct
from contextlib import suppress

from .. import linux

_OPEN_STATES = ("01", "04", "05", "08")  # ESTABLISHED, FIN_WAIT1, FIN_WAIT2, CLOSE_WAIT


def probe_all() -> None:
    """Probe in every network namespace, since containers have their own."""
    seen = set()
    pids = list(filter(str.isdigit, os.listdir("/proc")))
    with open("/proc/self/ns/net", "rb") as own:
        for pid in pids:
            with suppress(OSError):  # The process may have ended.
                if (name := os.readlink(path := f"/proc/{pid}/ns/net")) not in seen:
                    with open(path, "rb") as namespace:
                        linux.enter_namespace(namespace.fileno())
                    seen.add(name)
                    _probe_this_namespace()
        linux.enter_namespace(own.fileno())


def _probe_this_namespace() -> None:
    for table in ("tcp", "tcp6"):  # IPv6 sockets can hold IPv4 connections.
        with suppress(OSError), open(f"/proc/thread-self/net/{table}") as rows:
            for _, local, remote, state, *_ in map(str.split, rows.readlines()[1:]):
                if state in _OPEN_STATES:
                    _probe(_endpoint(local), _endpoint(remote))


def _endpoint(text: str) -> tuple[bytes, int]:
    address, _, port = text.partition(":")
    return bytes.fromhex(address[-8:])[::-1], int(port, 16)


def _probe(local: tuple[bytes, int], remote: tuple[bytes, int]) -> None:
    if local[0] == remote[0] or local[0][0] == 127:
        return
    addresses = remote[0] + local[0]
    segment = struct.pack(">HHIIBBH", remote[1], local[1], 0, 0, 5 << 4, 0x02, 1)
    checksum = -int.from_bytes(addresses + struct.pack(">HH", 6, 20) + segment) % 0xFFFF
    packet = struct.pack(">BxH4xBB2x", 0x45, 40, 64, 6) + addresses + segment
    with suppress(OSError), socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_RAW) as raw:
        raw.sendto(packet + struct.pack(">H2x", checksum), (socket.inet_ntoa(local[0]), 0))
