"""HTTP/1.1 connections to a guest or to a server, built on h11."""

from collections.abc import Callable
from typing import Any

import h11

from spacebox.gateway.http.messages import End, Part, ProtocolError, Request, Response
from spacebox.gateway.policy.errors import MalformedError
from spacebox.gateway.transport.streams import Stream
from spacebox.util.http1 import BoundedConnection, Headers, tokens, values, without


class Http1:
    """A connection that serves as the Channel of one exchange at a time."""

    def __init__(self, stream: Stream, role: Any) -> None:
        self.stream = stream
        self._h11 = BoundedConnection(role)
        self._chunked = False

    def start_next(self) -> bool:
        """Prepare for the next exchange. Returns False if the connection can't be reused."""
        if finished := self._h11.our_state is self._h11.their_state is h11.DONE:
            self._h11.start_next_cycle()
        return finished

    def on_half_close(self, callback: Callable[[], None] | None) -> None:
        self.stream.tcp.on_half_close = callback
        if callback and self.stream.tcp.peer_closed and not self._h11.trailing_data[0]:
            callback()

    def half_close(self) -> None:
        self.stream.tcp.write_eof()

    def raw_stream(self) -> Stream:
        self.stream.unread(self._h11.trailing_data[0])
        return self.stream

    async def _next_event(self) -> Any:
        while (event := self._h11.next_event()) is h11.NEED_DATA:
            self._h11.receive_data(await self.stream.read())
        return event

    async def _receive_event(self) -> Any:
        try:
            return await self._next_event()
        except h11.RemoteProtocolError as error:
            # Don't pass on h11's message: it may quote bytes that hold a secret.
            raise ProtocolError("the HTTP/1.1 message is malformed or cut short") from error

    async def _send_events(self, *events: h11.Event) -> None:
        self.stream.write(b"".join([self._h11.send(event) or b"" for event in events]))
        await self.stream.tcp.drain()

    async def _send_body(self, part: Part) -> None:
        if isinstance(part, End):
            trailers = part.trailers if self._chunked else []
            await self._send_events(h11.EndOfMessage(headers=trailers))
        elif isinstance(part, bytes) and part:
            await self._send_events(h11.Data(data=part))


def _body_part(event: Any) -> Part:
    if isinstance(event, h11.Data):
        return bytes(event.data)
    if isinstance(event, h11.EndOfMessage):
        return End(event.headers.raw_items())
    raise ProtocolError("the connection closed")


class GuestHttp1(Http1):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream, h11.SERVER)

    async def next_request(self) -> Request | None:
        try:
            event = await self._next_event()
        except h11.RemoteProtocolError:
            raise MalformedError("the request is not well-formed HTTP/1.1") from None
        if not isinstance(event, h11.Request):
            return None
        headers: Headers = event.headers.raw_items()
        chunked, length = values(headers, b"transfer-encoding"), values(headers, b"content-length")
        if event.http_version not in (b"1.0", b"1.1"):
            raise MalformedError("the request is not HTTP/1.0 or HTTP/1.1")
        if chunked and (length or event.http_version != b"1.1"):
            raise MalformedError("the request's body is framed in two ways")
        has_body = bool(chunked or (length and int(length[0])))
        if not has_body:
            self._h11.next_event()
        hosts = values(headers, b"host")
        return Request(event.method, event.target, hosts, without(headers, b"host"), has_body)

    async def receive(self) -> Part:
        return _body_part(await self._receive_event())

    async def send(self, part: Part) -> None:
        try:
            await (self._send_head(part) if isinstance(part, Response) else self._send_body(part))
        except h11.LocalProtocolError as error:
            raise ProtocolError("the response can't be put in HTTP/1.1") from error

    async def _send_head(self, response: Response) -> None:
        head: dict[str, Any] = {"status_code": response.status, "reason": response.reason}
        is_http11 = self._h11.their_http_version == b"1.1"
        if response.status >= 200:
            bodiless = response.status in (204, 304) or values(response.headers, b"content-length")
            self._chunked = is_http11 and not bodiless
            end = [] if response.has_body else [h11.EndOfMessage()]
            await self._send_events(h11.Response(headers=response.headers, **head), *end)
        elif is_http11 or response.status == 101:
            await self._send_events(h11.InformationalResponse(headers=response.headers, **head))


class ServerHttp1(Http1):
    def __init__(self, stream: Stream, *, to_proxy: Headers | None = None) -> None:
        """If `to_proxy` is set, the stream leads to a proxy, and those headers are added for it."""
        super().__init__(stream, h11.CLIENT)
        self._to_proxy = to_proxy

    @property
    def idle(self) -> bool:
        """Whether nothing is unread. Stray bytes would be mistaken for the next response."""
        return self.stream.tcp.idle and not self._h11.trailing_data[0]

    async def receive(self) -> Part:
        event = await self._receive_event()
        if isinstance(event, h11.Response | h11.InformationalResponse):
            return Response(event.status_code, event.headers.raw_items(), bytes(event.reason))
        return _body_part(event)

    async def send(self, part: Part) -> None:
        try:
            await (self._send_head(part) if isinstance(part, Request) else self._send_body(part))
        except h11.LocalProtocolError as error:
            raise ProtocolError("the request can't be put in HTTP/1.1") from error

    async def _send_head(self, request: Request) -> None:
        target, headers = request.target, [(b"Host", request.authorities[0]), *request.headers]
        self._chunked = request.has_body and not values(headers, b"content-length")
        if self._chunked:
            headers.append((b"Transfer-Encoding", b"chunked"))
        # A server that ignores this body would parse it as another, unchecked request.
        if request.has_body and request.method not in (b"POST", b"PUT", b"PATCH"):
            headers.append((b"Connection", b"close"))
        if tokens(headers, b"te"):
            headers.append((b"Connection", b"te"))
        if self._to_proxy is not None:
            headers += self._to_proxy
            if request.method != b"CONNECT":
                target = b"http://" + request.authorities[0] + target.removeprefix(b"*")
        head = h11.Request(method=request.method, target=target, headers=headers)
        await self._send_events(head, *([] if request.has_body else [h11.EndOfMessage()]))
