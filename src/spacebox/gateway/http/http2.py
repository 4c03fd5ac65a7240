"""HTTP/2 connections to a guest or to a server, built on h2.

Flow control is per stream, and a stream's window opens only as its data is forwarded. So a stalled
stream buffers a bounded amount and blocks no other.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from spacebox.gateway import fairness
from spacebox.gateway.http.messages import End, Part, ProtocolError, Request, Response
from spacebox.gateway.transport.streams import Stream
from spacebox.util.http1 import Headers, values

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
MAX_STREAMS = 128

# A guest has low latency, so it needs a smaller window than a server.
_GUEST_WINDOW, _SERVER_WINDOW = 128 * 1024, 512 * 1024
_CONNECTION_CREDIT = 2**29
_FRAME_BYTES = 64 * 1024
_SLICE_BYTES = 1024
_MAX_INTERIM_RESPONSES = 8


class _Connection(H2Connection):
    """Overrides h2's private parts, mostly to limit how much a peer can make it buffer."""

    MAX_CLOSED_STREAMS = 4 * MAX_STREAMS

    @property
    def missing_bytes(self) -> int:
        """How many bytes of a partly received frame are still to come."""
        partial_frame = self.incoming_buffer._data
        return (
            9 + int.from_bytes(partial_frame[:3]) - len(partial_frame)
            if len(partial_frame) >= 3
            else 0
        )

    def _receive_settings_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """Drop unknown settings. h2 would store them all, and iterate over them for each frame."""
        frame.settings = {code: value for code, value in frame.settings.items() if code < 16}
        return super()._receive_settings_frame(frame)

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """Keep the connection open. h2 would reject the rest of every response in progress."""
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]

    def receive_data(self, data: Any) -> list[events.Event]:
        """Reject oversized input early. h2 would buffer a 16 MiB frame, or 4 MiB of headers."""
        found = super().receive_data(data)
        headers = sum(len(frame.data) for frame in self.incoming_buffer._headers_buffer)
        if self.missing_bytes > _FRAME_BYTES + 9 or headers > self.DEFAULT_MAX_HEADER_LIST_SIZE:
            raise H2Error
        return found


class Http2:
    """An HTTP/2 connection. We are the server if `on_request` is given, or else the client."""

    def __init__(
        self,
        stream: Stream,
        scheme: bytes,
        on_request: Callable[[Request, "Http2Stream"], None] | None = None,
    ) -> None:
        self.stream = stream
        self.scheme = scheme
        self.h2 = _Connection(H2Configuration(client_side=not on_request, header_encoding=None))
        self.streams: dict[int, Http2Stream] = {}
        self.window_opened = asyncio.Event()
        self.window = _GUEST_WINDOW if on_request else _SERVER_WINDOW
        self._on_request = on_request
        self._closing = False
        limits = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: self.h2.DEFAULT_MAX_HEADER_LIST_SIZE,
            SettingCodes.INITIAL_WINDOW_SIZE: self.window,
            SettingCodes.MAX_FRAME_SIZE: _FRAME_BYTES,
        }
        self.h2.local_settings = Settings(client=not on_request, initial_values=limits)
        self.h2.max_inbound_frame_size = _FRAME_BYTES
        with self.sending() as h2:
            h2.initiate_connection()
            h2.increment_flow_control_window(_CONNECTION_CREDIT)

    @property
    def finished(self) -> bool:
        return self._closing and not self.streams

    @property
    def has_capacity(self) -> bool:
        limit = min(self.h2.remote_settings.max_concurrent_streams, MAX_STREAMS)
        return not self._closing and len(self.streams) < limit

    @contextmanager
    def sending(self) -> Iterator[H2Connection]:
        try:
            yield self.h2
        except H2Error as error:
            raise ProtocolError("the HTTP/2 stream is broken or closed") from error
        finally:
            self.stream.write(self.h2.data_to_send())

    async def run(self) -> None:
        """Process frames until the peer closes. Raises OSError if the connection breaks."""
        try:
            while data := await self.stream.read():
                start = 0
                while start < len(data):  # Take a few frames at a time: any may be costly.
                    end = start + min(self.h2.missing_bytes, _FRAME_BYTES) + _SLICE_BYTES
                    self._feed(data[start:end])
                    start = end
                    await fairness.yield_if_due()
        finally:
            self._closing = True
            for each in list(self.streams.values()):
                each.fail("the HTTP/2 connection closed")

    def _feed(self, data: bytes) -> None:
        with self.sending() as h2:
            for event in h2.receive_data(data):
                self._dispatch(event)
            if h2.inbound_flow_control_window < _CONNECTION_CREDIT // 2:
                h2.increment_flow_control_window(_CONNECTION_CREDIT)

    def _dispatch(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived) and self._on_request:
            stream = self.streams[event.stream_id] = Http2Stream(self, event.stream_id)
            self._on_request(_request(event), stream)
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self.window_opened.set()
        elif isinstance(event, events.ConnectionTerminated):
            self._closing = True
            for number, each in list(self.streams.items()):
                if not self._on_request and number > (event.last_stream_id or 0):
                    each.fail("the server is going away")
        elif known := self.streams.get(getattr(event, "stream_id", 0)):
            known.deliver(event)


class Http2Stream:
    """The Channel of one stream. A client stream gets its id when it sends the request."""

    def __init__(self, connection: Http2, stream_id: int = 0) -> None:
        self.on_failure: Callable[[], object] | None = None
        self._connection = connection
        self._id = stream_id
        self._heads: deque[Response] = deque()
        self._data = bytearray()
        self._end: End | None = None
        self._trailers: Headers = []
        self._unacknowledged = 0
        self._problem: str | None = None
        self._sent_all = False
        self._changed = asyncio.Event()

    def deliver(self, event: events.Event) -> None:
        match event:
            case events.DataReceived():
                self._data += event.data
                self._unacknowledged += event.flow_controlled_length
            case events.ResponseReceived() | events.InformationalResponseReceived():
                self._heads.append(_response(event))
                if len(self._heads) > _MAX_INTERIM_RESPONSES:
                    self._heads.popleft()
            case events.TrailersReceived():
                self._trailers = [(name, value) for name, value in event.headers]
            case events.StreamEnded():
                self._end = End(self._trailers)
            case events.StreamReset():
                self.fail("the HTTP/2 stream was reset")
        self._changed.set()

    def fail(self, problem: str) -> None:
        self._problem = problem
        self._changed.set()
        self._connection.window_opened.set()
        if self.on_failure:
            self.on_failure()

    def refuse(self) -> None:
        """Reset the stream with REFUSED_STREAM, which lets the client retry."""
        del self._connection.streams[self._id]
        with suppress(OSError), self._connection.sending() as h2:
            h2.reset_stream(self._id, ErrorCodes.REFUSED_STREAM)

    def close(self) -> None:
        """Close the stream, and reset it unless both sides had finished."""
        connection, self.on_failure = self._connection, None
        if connection.streams.pop(self._id, None) and not (self._sent_all and self._end):
            code = ErrorCodes.NO_ERROR if self._sent_all else ErrorCodes.INTERNAL_ERROR
            with suppress(OSError), connection.sending() as h2:
                h2.reset_stream(self._id, ErrorCodes.CANCEL if h2.config.client_side else code)

    async def receive(self) -> Part:
        while not self._heads:
            self._acknowledge()
            if self._data:
                data, self._data = bytes(self._data), bytearray()
                return data
            if self._end:
                return self._end
            if self._problem:
                raise ProtocolError(self._problem)
            self._changed.clear()
            await self._changed.wait()
        return self._heads.popleft()

    async def send(self, part: Part) -> None:
        if isinstance(part, bytes):
            await self._send_data(memoryview(part))
            return
        with self._connection.sending() as h2:
            if isinstance(part, Request):
                self._id = h2.get_next_available_stream_id()
                self._connection.streams[self._id] = self
            self._sent_all = isinstance(part, End) or not part.has_body
            if headers := _header_block(part, self._connection.scheme):
                h2.send_headers(self._id, headers, end_stream=self._sent_all)
            else:
                h2.end_stream(self._id)
        await self._connection.stream.tcp.drain()

    def on_half_close(self, callback: Callable[[], None] | None) -> None:
        """Do nothing: an HTTP/2 client resets the stream instead."""

    def half_close(self) -> None:
        """Do nothing: the end of the request has already half-closed the stream."""

    def raw_stream(self) -> Stream:
        raise ProtocolError("HTTP/2 has no upgrades")

    def _acknowledge(self) -> None:
        passed_on = self._unacknowledged - len(self._data)
        if passed_on >= self._connection.window // 4 and not (self._end or self._problem):
            self._unacknowledged -= passed_on
            with self._connection.sending() as h2:
                h2.increment_flow_control_window(passed_on, self._id)

    async def _send_data(self, data: memoryview) -> None:
        connection = self._connection
        while data:
            await connection.stream.tcp.drain()  # Other streams write here too.
            if self._problem:
                raise ProtocolError(self._problem)
            with connection.sending() as h2:
                size = max(0, min(h2.local_flow_control_window(self._id), len(data)))
                step = h2.max_outbound_frame_size
                for start in range(0, size, step):
                    h2.send_data(self._id, data[start : min(start + step, size)])
            data = data[size:]
            if not size:
                connection.window_opened.clear()
                await connection.window_opened.wait()


def _request(event: events.RequestReceived) -> Request:
    pseudo = {name: value for name, value in event.headers if name.startswith(b":")}
    return Request(
        method=pseudo.get(b":method", b""),
        target=pseudo.get(b":path", b""),
        authorities=values(event.headers, b":authority") + values(event.headers, b"host"),
        headers=[(n, v) for n, v in event.headers if not n.startswith(b":") and n != b"host"],
        has_body=event.stream_ended is None,
    )


def _response(event: events.ResponseReceived | events.InformationalResponseReceived) -> Response:
    status = b"".join(values(event.headers, b":status"))
    if not (status.isdigit() and len(status) == 3 and int(status) >= 100):
        raise ProtocolError("the response has no status")
    headers = [(name, value) for name, value in event.headers if not name.startswith(b":")]
    ended = isinstance(event, events.ResponseReceived) and event.stream_ended is not None
    return Response(int(status), headers, has_body=not ended)


def _header_block(part: Request | Response | End, scheme: bytes) -> Headers:
    if isinstance(part, Request):
        start = [(b":method", part.method), (b":scheme", scheme), (b":path", part.target)]
        return [*start, (b":authority", part.authorities[0]), *part.headers]
    if isinstance(part, Response):
        return [(b":status", b"%d" % part.status), *part.headers]
    return part.trailers
