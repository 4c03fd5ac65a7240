"""One WebSocket with a guest, message by message."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace

from starlette.types import Receive, Scope, Send
from websockets import datastructures, exceptions
from websockets.client import ClientProtocol
from websockets.frames import EXTERNAL_CLOSE_CODES, Frame, Opcode
from websockets.http11 import Response
from websockets.protocol import State
from websockets.typing import Subprotocol
from websockets.uri import parse_uri

from spacebox.api.proxy.request import OUR_SECRET, ProxiedRequest
from spacebox.model.errors import InvalidRequestError, UpstreamError
from spacebox.model.node import Tunnel
from spacebox.model.sandbox.spec import MIB
from spacebox.util.tasks import first_completed

MAX_MESSAGE_BYTES = 16 * MIB
# One read can hold half a million tiny frames, and other requests must not wait for them all.
_BYTES_PER_TURN = 4096
_GOING_AWAY, _FAILED = 1001, 1011


class _Guest:
    def __init__(self, tunnel: Tunnel, subprotocols: list[Subprotocol]) -> None:
        self.protocol = ClientProtocol(
            parse_uri("ws://guest"), subprotocols=subprotocols or None, max_size=MAX_MESSAGE_BYTES
        )
        self._tunnel = tunnel
        self._writing = asyncio.Lock()

    async def flush(self) -> None:
        async with self._writing:
            await self._tunnel.write(b"".join(self.protocol.data_to_send()))

    async def events(self) -> AsyncIterator[Frame | Response]:
        data = memoryview(b"")
        while not (self.protocol.parser_exc or self.protocol.handshake_exc):
            if not (data := data or memoryview(await self._tunnel.read())):
                return
            self.protocol.receive_data(bytes(data[:_BYTES_PER_TURN]))
            if data := data[_BYTES_PER_TURN:]:
                await asyncio.sleep(0)
            for event in self.protocol.events_received():
                assert isinstance(event, Frame | Response)
                if isinstance(event, Frame) and event.opcode in (Opcode.PING, Opcode.CLOSE):
                    with suppress(UpstreamError):
                        await self.flush()
                yield event


async def relay(
    tunnel: Tunnel, request: ProxiedRequest, scope: Scope, receive: Receive, send: Send
) -> None:
    offered = [each.strip() for text in scope["subprotocols"] for each in text.split(",")]
    tokens = [each for each in offered if OUR_SECRET.search(each.encode())]
    guest = _Guest(tunnel, [Subprotocol(each) for each in offered if each not in tokens])
    try:
        _send_handshake(guest.protocol, request)
    except (ValueError, exceptions.WebSocketException) as error:
        raise InvalidRequestError("the request can't be passed on") from error
    await guest.flush()
    await receive()  # Its `connect`.
    events = guest.events()

    response = await anext(events, None)
    if not isinstance(response, Response) or guest.protocol.handshake_exc:
        status = f", with status {response.status_code}" if isinstance(response, Response) else ""
        raise UpstreamError(f"the sandbox's server refused the WebSocket{status}")
    pairs = (
        (k.encode(), v.encode(errors="surrogateescape")) for k, v in response.headers.raw_items()
    )
    await send(
        {
            "type": "websocket.accept",
            # A browser insists that one of those that it offered is chosen.
            "subprotocol": guest.protocol.subprotocol or next(iter(tokens), None),
            "headers": [
                each for each in request.response_headers(pairs) if each[0] == b"set-cookie"
            ],
        }
    )
    await first_completed(_to_client(guest, events, send), _to_guest(guest, receive))


def _send_handshake(protocol: ClientProtocol, request: ProxiedRequest) -> None:
    handshake = protocol.connect()
    passed = [
        (name.decode(), value.decode(errors="surrogateescape"))
        for name, value in request.request_headers
        if not name.startswith(b"sec-websocket-")
    ]
    del handshake.headers["Host"]
    headers = datastructures.Headers([*passed, *handshake.headers.raw_items()])
    protocol.send_request(replace(handshake, path=request.target.decode(), headers=headers))


async def _to_client(guest: _Guest, events: AsyncIterator[Frame | Response], send: Send) -> None:
    message, is_text = bytearray(), False
    with suppress(UnicodeDecodeError):
        async for frame in events:
            assert isinstance(frame, Frame)
            if frame.opcode is Opcode.CLOSE:
                break
            if frame.opcode in (Opcode.PING, Opcode.PONG):
                continue
            is_text = is_text if frame.opcode is Opcode.CONT else frame.opcode is Opcode.TEXT
            message += frame.data
            if frame.fin:
                content = {"text": message.decode()} if is_text else {"bytes": bytes(message)}
                await send({"type": "websocket.send", **content})
                message.clear()
    close = guest.protocol.close_rcvd
    code, reason = (_valid_close_code(close.code, 1000), close.reason) if close else (_FAILED, "")
    await send({"type": "websocket.close", "code": code, "reason": reason})


async def _to_guest(guest: _Guest, receive: Receive) -> None:
    protocol = guest.protocol
    while (message := await receive())["type"] == "websocket.receive":
        if protocol.state is State.OPEN:
            if message.get("text") is None:
                protocol.send_binary(message["bytes"])
            else:
                protocol.send_text(message["text"].encode())
            with suppress(UpstreamError):  # The other direction tells of it.
                await guest.flush()
    if protocol.state is State.OPEN:
        protocol.send_close(
            _valid_close_code(message.get("code", 0), _GOING_AWAY), message.get("reason") or ""
        )
        await guest.flush()


def _valid_close_code(code: int, otherwise: int) -> int:
    return code if code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000 else otherwise
