"""A TCP port session's WebSocket: raw bytes in binary frames, and control in JSON text."""

import asyncio

from starlette.websockets import WebSocket

from spacebox.api.native.commands import frames
from spacebox.api.native.commands.events import attached, wire_event
from spacebox.model.node import Tunnel
from spacebox.util.tasks import first_completed


async def relay(socket: WebSocket, session_id: str, node_id: str, tunnel: Tunnel) -> None:
    client_ended = asyncio.Event()

    async def to_client() -> str:
        while data := await tunnel.read():
            await socket.send_bytes(data)
        if socket.query_params.get("half_close") == "true":
            await frames.send(socket, "eof")
            await client_ended.wait()
        return "backend_closed"

    async def to_guest() -> str:
        while True:
            match frame := await frames.receive_any(socket):
                case bytes():
                    await tunnel.write(frame)
                case frames.Control():
                    if frame.type == "close_stdin":
                        await tunnel.end_writing()
                        client_ended.set()
                    await frames.send(socket, "control_accepted", seq=frame.seq)
                case frames.Close():
                    return "client_closed"
                case _:
                    await frames.send_error(socket, "input_not_supported", "send binary frames")

    await socket.send_text(attached(session_id, node_id).json)
    await socket.send_text(
        wire_event("closed", reason=await first_completed(to_client(), to_guest())).json
    )
