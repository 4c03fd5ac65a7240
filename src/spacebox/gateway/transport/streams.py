"""Byte streams with back-pressure and half-close: a socket, and TLS over any stream."""

import asyncio
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, Self, cast

from spacebox.gateway import fairness

_BUFFER_BYTES = 256 * 1024
_RECORD_BYTES = 16 * 1024
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_SOCKET_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _BUFFER_BYTES),
    # Connections have no time limit, but keepalive ends one 11 minutes after its peer vanishes.
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 20),
)


class Stream(Protocol):
    @property
    def tcp(self) -> "TcpStream":
        """The underlying TCP connection."""

    async def read(self) -> bytes:
        """Read some bytes. An empty result means that the peer has finished sending."""

    def unread(self, data: bytes) -> None: ...

    def write(self, data: bytes) -> None:
        """Buffer data for sending. Follow it with `tcp.drain`."""

    def write_eof(self) -> None: ...


class TcpStream(asyncio.Protocol):
    """A TCP connection. Unlike asyncio's streams, it delivers data received before a reset."""

    _transport: asyncio.Transport

    def __init__(self, throttle: fairness.Throttle | None) -> None:
        self.on_half_close: Callable[[], None] | None = None
        self.on_reset: Callable[[], object] | None = None
        self.peer_closed = False
        self._throttle = throttle
        self._uncharged = 0
        self._received = bytearray()
        self._broken = self._lost = self._sent_eof = self._write_paused = False
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    @classmethod
    async def over(
        cls, connection: socket.socket, throttle: fairness.Throttle | None = None
    ) -> Self:
        try:
            for option in _SOCKET_OPTIONS:
                connection.setsockopt(*option)
        except OSError:
            connection.close()
            raise
        loop = asyncio.get_running_loop()
        return (await loop.connect_accepted_socket(lambda: cls(throttle), connection))[1]

    @property
    def tcp(self) -> Self:
        return self

    @property
    def idle(self) -> bool:
        """Whether the connection is open both ways, with nothing to read."""
        return not (self._received or self.peer_closed or self._lost or self._sent_eof)

    async def read(self) -> bytes:
        # Otherwise a peer that sends requests and never reads would make us buffer without limit.
        if not self._lost and self._transport.get_write_buffer_size() > 4 * _BUFFER_BYTES:
            await self.drain()
        while not self._received:
            if self.peer_closed:
                return b""
            if self._lost:
                raise ConnectionResetError("the connection was reset")
            self._readable.clear()
            await self._readable.wait()
        if self._throttle:
            charged = len(self._received)
            await self._throttle.charge(charged)
            self._uncharged += len(self._received) - charged
        data, self._received = bytes(self._received), bytearray()
        if len(data) >= _BUFFER_BYTES and not self._lost and not self.peer_closed:
            self._transport.resume_reading()
        return data

    def unread(self, data: bytes) -> None:
        self._received[:0] = data

    def write(self, data: bytes) -> None:
        if self._sent_eof or self._transport.is_closing():
            self._broken = True
        elif data:
            self._transport.write(data)
            self._uncharged += len(data)

    async def drain(self) -> None:
        if self._throttle and self._uncharged:
            size, self._uncharged = self._uncharged, 0
            await self._throttle.charge(size)
        await fairness.yield_if_due()
        while self._write_paused and not self._lost:
            self._writable.clear()
            await self._writable.wait()
        if self._broken:
            raise ConnectionResetError("the connection was reset")

    def write_eof(self) -> None:
        if not self._sent_eof and not self._transport.is_closing():
            self._sent_eof = True
            self._transport.write_eof()

    async def finish(self) -> None:
        """Close the connection once all written data has been sent."""
        self._transport.close()
        while not self._lost:
            self._writable.clear()
            await self._writable.wait()

    def close(self) -> None:
        """Close at once, for a connection that has nothing more to send."""
        self._transport.abort()

    def abort(self) -> None:
        """Discard unsent data, and reset the connection."""
        if not self._lost:
            if connection := self._transport.get_extra_info("socket"):
                with suppress(OSError):
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_BUFFER_BYTES)

    def data_received(self, data: bytes) -> None:
        self._received += data
        self._readable.set()
        if len(self._received) >= _BUFFER_BYTES:
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        self.peer_closed = True
        self._readable.set()
        if self.on_half_close:
            self.on_half_close()
        return True

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost, self._broken = True, self._broken or exc is not None
        self._readable.set()
        self._writable.set()
        if exc and self.on_reset:
            self.on_reset()
        self.on_reset = self.on_half_close = None


class TlsStream:
    def __init__(self, inner: Stream, context: ssl.SSLContext, server_name: str | None) -> None:
        """Act as a client of `server_name`, or as the server if that is None."""
        self.tcp = inner.tcp
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        self._plain: list[bytes] = []
        self._ended = False

    @property
    def protocol(self) -> str | None:
        return self._tls.selected_alpn_protocol()

    async def handshake(self) -> Self:
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                pass
            finally:
                self._flush()
            if not (data := await self._inner.read()):
                raise ConnectionResetError("the connection closed during the TLS handshake")
            self._incoming.write(data)
        self._decrypt()
        return self

    async def read(self) -> bytes:
        while not self._plain and not self._ended:
            if data := await self._inner.read():
                self._incoming.write(data)
                self._decrypt()
            else:
                self._ended = True  # Many peers send no close_notify.
        plain, self._plain = self._plain, []
        return b"".join(plain)

    def unread(self, data: bytes) -> None:
        if data:
            self._plain.insert(0, data)

    def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            self._flush()

    def write_eof(self) -> None:
        with suppress(ssl.SSLError):  # unwrap also wants the peer's close_notify.
            self._tls.unwrap()
        self._flush()
        self._inner.write_eof()

    def _decrypt(self) -> None:
        try:
            while self._incoming.pending or self._tls.pending():
                if not (piece := self._tls.read(_RECORD_BYTES)):
                    self._ended = True
                    break
                self._plain.append(piece)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self._ended = True
        self._flush()

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._inner.write(self._outgoing.read())


async def splice(
    guest: Stream, server: Stream, inbound: Callable[[bytes], bytes] = lambda data: data
) -> None:
    """Copy both ways until both have ended. Raises OSError if either breaks."""

    async def copy(source: Stream, sink: Stream, change: Callable[[bytes], bytes]) -> None:
        while data := await source.read():
            sink.write(change(data))
            await sink.tcp.drain()
        sink.write_eof()

    async def outward() -> None:
        # A server that has stopped reading may still be sending.
        with suppress(OSError):
            await copy(guest, server, lambda data: data)

    sending = asyncio.create_task(outward())
    try:
        await copy(server, guest, inbound)
        await sending
    finally:
        sending.cancel()
        await asyncio.wait([sending])
    await server.tcp.finish()
