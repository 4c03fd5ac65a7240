"""Ends the TCP connections that did not survive a suspend or a fork.

A program that waits on one would wait for ever, since nobody is left to reset it. So each is sent
a stray SYN. The kernel answers that by asking the other end, which resets it unless it is alive.
"""

import socket
import struct
from contextlib import suppress

_OPEN_STATES = ("01", "04", "05", "08")


def probe_all() -> None:
    for table in ("tcp", "tcp6"):  # IPv6 sockets can hold IPv4 connections.
        with suppress(OSError), open(f"/proc/net/{table}") as rows:
            for _, ours, theirs, state, *_ in map(str.split, rows.readlines()[1:]):
                if state in _OPEN_STATES:
                    _probe(_endpoint(ours), _endpoint(theirs))


def _endpoint(text: str) -> tuple[bytes, int]:
    address, _, port = text.partition(":")
    return bytes.fromhex(address[-8:])[::-1], int(port, 16)


def _probe(ours: tuple[bytes, int], theirs: tuple[bytes, int]) -> None:
    if ours[0] == theirs[0] or ours[0][0] == 127:
        return
    addresses = theirs[0] + ours[0]
    segment = struct.pack(">HHIIBBH", theirs[1], ours[1], 0, 0, 5 << 4, 0x02, 1)
    checksum = -int.from_bytes(addresses + struct.pack(">HH", 6, 20) + segment) % 0xFFFF
    packet = struct.pack(">BxH4xBB2x", 0x45, 40, 64, 6) + addresses + segment
    with suppress(OSError), socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_RAW) as raw:
        raw.sendto(packet + struct.pack(">H2x", checksum), (socket.inet_ntoa(ours[0]), 0))
