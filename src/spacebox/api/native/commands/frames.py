"""What a client may send on a session's WebSocket."""

from typing import Annotated, Literal

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import Field, TypeAdapter, ValidationError

from spacebox.api.common import fields
from spacebox.api.common.json_limits import MAX_VALUES, ValueCounter
from spacebox.api.native.commands.events import wire_event


class Attach(fields.Body):
    type: Literal["attach"]
    token: str


class Input(fields.Body):
    type: Literal["input"]
    seq: int
    data_base64: fields.Base64


class Signal(fields.Body):
    type: Literal["signal"]
    seq: int
    signal: fields.SignalNumber


class Control(fields.Body):
    type: Literal["close_stdin", "heartbeat"]
    seq: int


class Resize(fields.Body):
    type: Literal["resize"]
    cols: int
    rows: int


class Close(fields.Body):
    type: Literal["close"]


Frame = Attach | Input | Signal | Control | Resize | Close
_FRAMES: TypeAdapter[Frame] = TypeAdapter(Annotated[Frame, Field(discriminator="type")])


class FrameError(Exception):
    """Ends the connection with an `error` frame."""

    def __init__(self, code: str, message: str) -> None:
        self.body = {"code": code, "message": message, "retryable": False}


async def receive(socket: WebSocket) -> Frame:
    if isinstance(frame := await receive_any(socket), bytes):
        raise FrameError("binary_client_frames_not_supported", "frames must be JSON text")
    return frame


async def receive_any(socket: WebSocket) -> Frame | bytes:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    if message.get("text") is None:
        return bytes(message["bytes"])
    (counter := ValueCounter()).add(message["text"].encode())
    if counter.values > MAX_VALUES:
        raise FrameError("attach_frame_invalid", f"the frame has over {MAX_VALUES} JSON values")
    try:
        return _FRAMES.validate_json(message["text"])
    except ValidationError as error:
        problem = error.errors()[0]
        where = problem["loc"][-1] if problem["loc"] else "the frame"
        raise FrameError("attach_frame_invalid", f"{where} is missing or invalid") from None


async def send(socket: WebSocket, kind: str, **content: object) -> None:
    await socket.send_text(wire_event(kind, **content).json)


async def send_error(socket: WebSocket, code: str, message: str) -> None:
    await send(socket, "error", code=code, message=message, retryable=False)
