"""The protocol between a server and its gateway: requests and replies on a Unix socket.

One request is sent at a time. A frame is a length, sent with any descriptors, and then JSON.
"""

import asyncio
import hashlib
import os
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from spacebox.gateway.policy.operator import Operator
from spacebox.host import sockets
from spacebox.model.network.rules import EgressConfig
from spacebox.model.network.traffic import Counters

LISTENER_FD = 3

_LENGTH = struct.Struct("<I")
_MAX_FRAME_BYTES = 32 * 1024 * 1024


@dataclass(frozen=True)
class Configure:
    operator: Operator
    kind: Literal["configure"] = "configure"


@dataclass(frozen=True)
class Attach:
    """Sent with five descriptors: TCP listener, DNS socket, synthetic IPs, journal, usage."""

    # Identifies one VM of one sandbox.
    key: str
    egress: EgressConfig
    authority: str = field(repr=False)
    kind: Literal["attach"] = "attach"


@dataclass(frozen=True)
class Update:
    key: str
    egress: EgressConfig
    kind: Literal["update"] = "update"


@dataclass(frozen=True)
class Detach:
    key: str
    kind: Literal["detach"] = "detach"


@dataclass(frozen=True)
class Report:
    kind: Literal["report"] = "report"


@dataclass(frozen=True)
class Count:
    key: str
    kind: Literal["count"] = "count"


@dataclass(frozen=True)
class Reply:
    # `keys` and `decisions` are set only in the reply to a Report.
    keys: tuple[str, ...] = ()
    decisions: dict[str, int] = field(default_factory=dict)
    problem: str | None = None
    counters: Counters | None = None


ControlRequest = Configure | Attach | Update | Detach | Report | Count
REQUEST: TypeAdapter[ControlRequest] = TypeAdapter(
    Annotated[ControlRequest, Field(discriminator="kind")]
)
REPLY = TypeAdapter(Reply)


def code_version() -> bytes:
    """Hash the gateway's source. A server replaces a gateway that reports a different hash."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for name in ("gateway", "model", "util"):
        for path in sorted((package / name).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


async def send(connection: socket.socket, payload: bytes, fds: Sequence[int] = ()) -> None:
    # The peer has read every earlier frame, so this send can't block.
    socket.send_fds(connection, [_LENGTH.pack(len(payload))], fds)
    await asyncio.get_running_loop().sock_sendall(connection, payload)


async def receive(connection: socket.socket) -> tuple[bytes, list[int]]:
    """Receive a frame and its descriptors. Raises ConnectionError if the peer has gone."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection.fileno())
    head, fds = sockets.receive_with_fds(connection, _LENGTH.size)
    try:
        if len(head) < _LENGTH.size:
            raise ConnectionResetError
        (size,) = _LENGTH.unpack(head)
        if size > _MAX_FRAME_BYTES:
            raise ConnectionResetError
        payload = bytearray()
        while len(payload) < size:
            if not (piece := await loop.sock_recv(connection, size - len(payload))):
                raise ConnectionResetError
            payload += piece
    except BaseException:
        for fd in fds:
            os.close(fd)
        raise
    return bytes(payload), fds
