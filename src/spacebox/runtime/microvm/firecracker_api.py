"""Firecracker's HTTP API and vsock handshake. Replies are bounded: a VMM may be compromised."""

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import h11

from spacebox.runtime.base import InstanceError

API_SECONDS = 120  # A snapshot writes and syncs all the memory that was touched.
_MAX_REPLY_BYTES = 64 * 1024
_MAX_VSOCK_LINE = 32


@dataclass(frozen=True)
class FirecrackerApi:
    connect: Callable[[], Awaitable[socket.socket]]

    async def call(self, method: str, path: str, body: object = None) -> Any:
        try:
            async with asyncio.timeout(API_SECONDS):
                with await self.connect() as connection:
                    status, reply = await _exchange(connection, method, path, body)
            answer = json.loads(reply) if reply else None
        except (OSError, h11.ProtocolError, ValueError, RecursionError) as error:
            problem = str(error) or "it does not answer"
            raise InstanceError(
                f"Firecracker failed at {method} {path}: {problem[:200]}"
            ) from error
        if status >= 300:
            fault = answer.get("fault_message") if isinstance(answer, dict) else None
            raise InstanceError(
                f"Firecracker refused {method} {path}: {str(fault or status)[:500]}"
            )
        return answer


async def _exchange(
    connection: socket.socket, method: str, path: str, body: object
) -> tuple[int, bytes]:
    loop, http = asyncio.get_running_loop(), h11.Connection(h11.CLIENT)
    content = b"" if body is None else json.dumps(body).encode()
    headers = [("Host", "firecracker")]
    if content:
        headers += [("Content-Type", "application/json"), ("Content-Length", str(len(content)))]
    head = http.send(h11.Request(method=method, target=path, headers=headers))
    await loop.sock_sendall(connection, head + content)
    status, reply, received = 0, b"", 0
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            data = await loop.sock_recv(connection, _MAX_REPLY_BYTES)
            received += len(data)
            if received > _MAX_REPLY_BYTES:
                raise ValueError("its reply is too large")
            if not data:
                raise ConnectionResetError("it closed the connection")
            http.receive_data(data)
        elif isinstance(event, h11.Response):
            status = event.status_code
        elif isinstance(event, h11.Data):
            reply += event.data
    return status, reply


async def dial_guest(connection: socket.socket, port: int) -> socket.socket:
    """Turn a connection to the vsock device's socket into one to a port in the guest."""
    loop, line = asyncio.get_running_loop(), b""
    try:
        await loop.sock_sendall(connection, f"CONNECT {port}\n".encode())
        while not line.endswith(b"\n") and len(line) < _MAX_VSOCK_LINE:
            # Read one byte at a time, since what follows the line belongs to the guest.
            if not (byte := await loop.sock_recv(connection, 1)):
                break
            line += byte
        if not (line.startswith(b"OK ") and line.endswith(b"\n")):
            raise ConnectionRefusedError("nothing listens in the guest")
    except BaseException:
        connection.close()
        raise
    return connection
