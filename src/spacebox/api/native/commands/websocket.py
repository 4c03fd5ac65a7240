"""The WebSocket attach: a session's events out, and its input and signals in."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from spacebox.api.common import errors
from spacebox.api.native.commands import frames, tunnel
from spacebox.api.native.commands.events import WireEvent, watch_events, wire_events
from spacebox.api.native.commands.frames import FrameError
from spacebox.api.native.commands.tokens import handshake_token, session_for, subprotocol_token
from spacebox.control.commands.cursors import Cursor
from spacebox.control.commands.streams import Attachment
from spacebox.control.services import Services
from spacebox.control.sessions import Handle
from spacebox.model.errors import InvalidRequestError, SessionEndedError, SpaceboxError
from spacebox.model.records import check_session_id
from spacebox.model.sandbox.commands import TerminalSize
from spacebox.util.tasks import first_completed, with_timeout

router = APIRouter()

AUTHENTICATE_SECONDS = 5
MAX_UNAUTHENTICATED = 256
_QUEUED_INPUTS = 16
_CODES = {
    "unauthorized": "invalid_token",
    "not_found": "session_not_found",
    "rate_limited": "too_many_attached_streams",
    "conflict": "route_state_invalid",
    "wrong_kind": "unsupported_session_kind",
    "not_ready": "session_not_ready",
}


@router.websocket("/v1/sessions/{session_id}/attach")
async def attach(socket: WebSocket, session_id: str) -> None:
    services: Services = socket.app.state.services
    try:
        check_session_id(session_id, "session_id")
        token, last_event_id = handshake_token(socket), _resume_from(socket)
        handle = await session_for(services, session_id, token) if token else None
    except SpaceboxError as error:
        await socket.send_denial_response(errors.response_for(error, socket.scope))
        return
    await socket.accept(subprotocol_token(socket))
    with suppress(WebSocketDisconnect, RuntimeError):  # Starlette's word for a send after a close.
        try:
            handle = handle or await _authenticate(socket, services, session_id)
            await _serve_session(socket, services, handle, last_event_id)
        except FrameError as error:
            await socket.send_json({"type": "error", **error.body})
        except SessionEndedError:
            await frames.send(socket, "closed", reason="revoked")
        except SpaceboxError as error:
            body = errors.data_plane_body(error)
            code = _CODES.get(error.details.get("reason", "")) or _CODES.get(body["code"])
            await socket.send_json(
                {"type": "error", **body, "code": code or "backend_stream_error"}
            )
        await socket.close()


def _resume_from(socket: WebSocket) -> int | None:
    """A client that comes back says the `seq` of the last output that it has."""
    if (text := socket.query_params.get("after")) is None:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 12):
        raise InvalidRequestError("after must be the seq of some output", field="after")
    return Cursor().at(int(text)).id if int(text) else None


async def _serve_session(
    socket: WebSocket, services: Services, handle: Handle, last_event_id: int | None
) -> None:
    node_id = services.sandboxes.node_of(handle.sandbox)
    if handle.session.kind == "port":
        access = await services.ports.by_session(handle, "tcp")
        await access.connect(partial(tunnel.relay, socket, handle.session.id, node_id))
    elif handle.session.kind == "file_watch":
        await _send_watch(socket, await watch_events(services, handle, None))
    else:
        attachment = await services.commands.attach(handle, writable=True)
        await _ProcessSocket(socket, attachment).run(
            wire_events(attachment, node_id, last_event_id)
        )


async def _authenticate(socket: WebSocket, services: Services, session_id: str) -> Handle:
    waiting: set[int] = socket.app.state.unauthenticated_sockets
    if len(waiting) >= MAX_UNAUTHENTICATED:
        raise FrameError("too_many_unauthenticated_sockets", "send the token with the handshake")
    waiting.add(id(socket))
    try:
        frame = await with_timeout(frames.receive(socket), AUTHENTICATE_SECONDS)
    except TimeoutError:
        message = f"no attach frame came within {AUTHENTICATE_SECONDS} s"
        raise FrameError("attach_deadline_exceeded", message) from None
    finally:
        waiting.discard(id(socket))
    if not isinstance(frame, frames.Attach):
        raise FrameError("attach_required", "the first frame must be attach")
    return await services.sessions.by_token(session_id, frame.token)


async def _send_watch(socket: WebSocket, events: AsyncGenerator[WireEvent, None]) -> None:
    async def read_frames() -> None:
        while not isinstance(frame := await frames.receive(socket), frames.Close):
            if isinstance(frame, frames.Control) and frame.type == "heartbeat":
                await frames.send(socket, "control_accepted", seq=frame.seq)
            else:
                await frames.send_error(socket, "input_not_supported", "a watch takes no input")
        await frames.send(socket, "closed", reason="client_closed")

    await first_completed(_forward(socket, events), read_frames())


async def _forward(socket: WebSocket, events: AsyncGenerator[WireEvent, None]) -> None:
    async with aclosing(events):
        async for event in events:
            await socket.send_text(event.json)


@dataclass(frozen=True)
class _ProcessSocket:
    socket: WebSocket
    attachment: Attachment
    # Input waits here, so that a signal can overtake what a full pipe holds up.
    inputs: asyncio.Queue[frames.Input | frames.Control] = field(
        default_factory=lambda: asyncio.Queue(_QUEUED_INPUTS)
    )

    async def run(self, events: AsyncGenerator[WireEvent, None]) -> None:
        await first_completed(
            _forward(self.socket, events), self._read_frames(), self._write_input()
        )

    async def _read_frames(self) -> None:
        while True:
            frame = await frames.receive(self.socket)
            self._check_not_revoked()
            match frame:
                case frames.Input() | frames.Control(type="close_stdin"):
                    await self.inputs.put(frame)
                case frames.Signal():
                    await frames.send(self.socket, "control_accepted", seq=frame.seq)
                    await self.attachment.input.signal(frame.signal)
                case frames.Control():
                    await frames.send(self.socket, "control_accepted", seq=frame.seq)
                case frames.Resize():
                    await self._resize(TerminalSize(frame.cols, frame.rows))
                case frames.Attach():
                    await frames.send_error(
                        self.socket, "already_attached", "this socket is already attached"
                    )
                case _:
                    await frames.send(self.socket, "closed", reason="client_closed")
                    return

    def _check_not_revoked(self) -> None:
        """The output side notices too, but not while it waits for a client that reads nothing."""
        if self.attachment.handle.revoked.is_set():
            raise SessionEndedError

    async def _resize(self, size: TerminalSize) -> None:
        if not self.attachment.handle.session.command.pty:
            await frames.send_error(
                self.socket, "resize_not_supported", "the process has no terminal"
            )
        elif not (0 < size.cols < 65536 and 0 < size.rows < 65536):
            await frames.send_error(
                self.socket, "invalid_resize", "cols and rows must be from 1 to 65535"
            )
        else:
            await self.attachment.input.resize(size)

    async def _write_input(self) -> None:
        while True:
            frame = await self.inputs.get()
            self._check_not_revoked()
            if isinstance(frame, frames.Control) and self.attachment.handle.session.command.pty:
                await frames.send_error(
                    self.socket, "input_not_supported", "a terminal's input can't be closed"
                )
                continue
            if isinstance(frame, frames.Control):
                await frames.send(self.socket, "control_accepted", seq=frame.seq)
                await self.attachment.input.close()
                continue
            try:
                await self.attachment.input.write(frame.data_base64)
            except SpaceboxError as error:
                if error.details.get("reason") != "stdin_closed":
                    raise
                await frames.send_error(self.socket, "input_not_supported", error.message)
            else:
                await frames.send(self.socket, "input_accepted", seq=frame.seq)
