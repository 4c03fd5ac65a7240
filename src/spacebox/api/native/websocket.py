"""The WebSocket attach: a command's events out, and its input and signals in."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Annotated, Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import Field, TypeAdapter, ValidationError

from spacebox.api.native import errors, fields
from spacebox.api.native.edge import bearer
from spacebox.api.native.events import wire_event, wire_events
from spacebox.api.native.sessions import TOKEN, check_token, refuse_token_in_url
from spacebox.control.commands import Handle
from spacebox.control.services import Services
from spacebox.control.streams import Attachment
from spacebox.model.errors import SpaceboxError
from spacebox.model.ids import check_id
from spacebox.model.tasks import first

router = APIRouter()

AUTHENTICATE_SECONDS = 5
MAX_UNAUTHENTICATED = 256
_QUEUED_INPUTS = 16
_CODES = {
    "unauthorized": "invalid_token",
    "not_found": "session_not_found",
    "rate_limited": "too_many_attached_streams",
    "conflict": "route_state_invalid",
    "not_ready": "session_not_ready",
}


class _Attach(fields.Body):
    type: Literal["attach"]
    token: str


class _Input(fields.Body):
    type: Literal["input"]
    seq: int
    data_base64: fields.Base64


class _Signal(fields.Body):
    type: Literal["signal"]
    seq: int
    signal: fields.SignalNumber


class _Control(fields.Body):
    type: Literal["close_stdin", "heartbeat"]
    seq: int


class _Bare(fields.Body):
    type: Literal["resize", "close"]


_Frame = _Attach | _Input | _Signal | _Control | _Bare
_FRAMES: TypeAdapter[_Frame] = TypeAdapter(Annotated[_Frame, Field(discriminator="type")])


class _FrameError(Exception):
    """Ends the connection with an `error` frame."""

    def __init__(self, code: str, message: str) -> None:
        self.body = {"code": code, "message": message, "retryable": False}


@router.websocket("/v1/sessions/{session_id}/attach")
async def attach(socket: WebSocket, session_id: str) -> None:
    services: Services = socket.app.state.services
    protocol = next(filter(TOKEN.fullmatch, socket.scope["subprotocols"]), None)
    try:
        check_id("proc", session_id, "session_id")
        refuse_token_in_url(socket)
        token = bearer(socket.headers) or protocol
        handle = await services.commands.by_token(session_id, check_token(token)) if token else None
    except SpaceboxError as error:
        await socket.send_denial_response(errors.response_for(error, socket.scope))
        return
    await socket.accept(protocol)
    with suppress(WebSocketDisconnect, RuntimeError):  # Starlette's word for a send after a close.
        try:
            handle = handle or await _authenticate(socket, services, session_id)
            attachment = await services.commands.attach(handle, writable=True)
            await _Conversation(socket, attachment, services.node.info.id).run()
        except _FrameError as error:
            await socket.send_json({"type": "error", **error.body})
        except SpaceboxError as error:
            body = errors.data_plane_body(error)
            code = _CODES.get(body["code"], "backend_stream_error")
            await socket.send_json({"type": "error", **body, "code": code})
        await socket.close()


async def _authenticate(socket: WebSocket, services: Services, session_id: str) -> Handle:
    waiting: set[int] = socket.app.state.unauthenticated_sockets
    if len(waiting) >= MAX_UNAUTHENTICATED:
        raise _FrameError("too_many_unauthenticated_sockets", "send the token with the handshake")
    waiting.add(id(socket))
    try:
        frame = await asyncio.wait_for(_receive(socket), AUTHENTICATE_SECONDS)
    except TimeoutError:
        message = f"no attach frame came within {AUTHENTICATE_SECONDS} s"
        raise _FrameError("attach_deadline_exceeded", message) from None
    finally:
        waiting.discard(id(socket))
    if not isinstance(frame, _Attach):
        raise _FrameError("attach_required", "the first frame must be attach")
    return await services.commands.by_token(session_id, frame.token)


async def _receive(socket: WebSocket) -> _Frame:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    if message.get("text") is None:
        raise _FrameError("binary_client_frames_not_supported", "frames must be JSON text")
    try:
        return _FRAMES.validate_json(message["text"])
    except ValidationError as error:
        problem = error.errors()[0]
        where = problem["loc"][-1] if problem["loc"] else "the frame"
        raise _FrameError("attach_frame_invalid", f"{where} is missing or invalid") from None


@dataclass(frozen=True)
class _Conversation:
    socket: WebSocket
    attachment: Attachment
    node_id: str
    # Input waits here, so that a signal can overtake what a full pipe holds up.
    inputs: asyncio.Queue[_Input | _Control] = field(
        default_factory=lambda: asyncio.Queue(_QUEUED_INPUTS)
    )

    async def run(self) -> None:
        await first(self._send_events(), self._take_frames(), self._feed_input())

    async def _send_events(self) -> None:
        async with aclosing(wire_events(self.attachment, self.node_id, None)) as events:
            async for event in events:
                await self.socket.send_text(event.json)

    async def _take_frames(self) -> None:
        while True:
            match frame := await _receive(self.socket):
                case _Input() | _Control(type="close_stdin"):
                    await self.inputs.put(frame)
                case _Signal():
                    await self._send("control_accepted", seq=frame.seq)
                    processes = await self.attachment.reconnect()
                    await processes.signal(self.attachment.session_id, frame.signal, group=False)
                case _Control():
                    await self._send("control_accepted", seq=frame.seq)
                case _Bare(type="resize"):
                    await self._complain("resize_not_supported", "the process has no terminal")
                case _Attach():
                    await self._complain("already_attached", "this socket is already attached")
                case _:
                    await self._send("closed", reason="client_closed")
                    return

    async def _feed_input(self) -> None:
        session_id = self.attachment.session_id
        while True:
            frame = await self.inputs.get()
            processes = await self.attachment.reconnect()
            if isinstance(frame, _Control):
                await self._send("control_accepted", seq=frame.seq)
                await processes.close_stdin(session_id)
                continue
            try:
                await processes.write_stdin(session_id, frame.data_base64, None)
            except SpaceboxError as error:
                if error.details.get("reason") != "stdin_closed":
                    raise
                await self._complain("input_not_supported", error.message)
            else:
                await self._send("input_accepted", seq=frame.seq)

    async def _complain(self, code: str, message: str) -> None:
        await self._send("error", code=code, message=message, retryable=False)

    async def _send(self, kind: str, **content: object) -> None:
        await self.socket.send_text(wire_event(kind, **content).json)
