"""Forwards a local port to a sandbox's, with a WebSocket for each connection."""

import asyncio
import json
import struct
import sys
from contextlib import closing, suppress
from socket import SO_LINGER, SOL_SOCKET

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from spacebox.client.transport import trust
from spacebox.client.transport.api import Api, idempotency_header, segment
from spacebox.client.transport.io import AsyncIo
from spacebox.model.errors import SpaceboxError
from spacebox.util.tasks import background_task
from spacebox.util.terminal import say

_CHUNK_BYTES = 256 * 1024


async def forward(sandbox_id: str, address: str, local_port: int, port: int) -> None:
    api, path = Api(AsyncIo(), None, None), f"/sandboxes/{segment(sandbox_id)}"
    key = idempotency_header()

    async def session() -> dict[str, str]:
        """Return the port session with a fresh token. The idempotency key keeps it the same one."""
        body = {"port": port, "protocol": "tcp"}
        created = await api.call("POST", f"{path}/port-sessions", body=body, headers=key)
        return {"id": created["id"], **created["attach"]}

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, asyncio.CancelledError):
            try:
                attach = await session()
                trusted = trust.trust_for(httpx.URL(api.base))
                async with (
                    connect(
                        "ws" + api.base[len("http") :] + attach["url"] + "?half_close=true",
                        additional_headers={
                            "authorization": f"Bearer {attach['token']}",
                            "prefer": "wake",
                        },
                        compression=None,
                        max_size=None,
                        ping_timeout=None,
                        proxy=None if api.is_local else True,
                        ssl=trust.context(trusted) if trusted else None,
                    ) as socket,
                    background_task(_send(reader, socket)),
                ):
                    await _receive(socket, writer)
            except (SpaceboxError, WebSocketException) as error:
                say(str(error))
                # Reset the connection, so that the peer doesn't take a cut stream as complete.
                reset = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_LINGER, reset)

    session_id = (await session())["id"]
    try:
        async with await asyncio.start_server(serve, address, local_port) as server:
            host, bound = server.sockets[0].getsockname()[:2]
            print(f"{host}:{bound} -> port {port} of {sandbox_id}", flush=True)
            await asyncio.Event().wait()
    finally:
        with suppress(SpaceboxError):
            await api.call_once("DELETE", f"{path}/sessions/{session_id}")


async def _send(reader: asyncio.StreamReader, socket: ClientConnection) -> None:
    with suppress(WebSocketException):  # `_receive` reports the error.
        while data := await reader.read(_CHUNK_BYTES):
            await socket.send(data)
        await socket.send(json.dumps({"type": "close_stdin", "seq": 1}))


async def _receive(socket: ClientConnection, writer: asyncio.StreamWriter) -> None:
    async for message in socket:
        if isinstance(message, bytes):
            writer.write(message)
            await writer.drain()
        elif (frame := json.loads(message))["type"] == "error":
            raise SpaceboxError(frame["message"])
        elif frame["type"] == "eof":
            writer.write_eof()
        elif frame.get("reason") == "revoked":
            raise SpaceboxError("the session was revoked, or the port closed")
