"""HTTP messages and channels, independent of the HTTP version."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from spacebox.gateway.transport.streams import Stream
from spacebox.util.http1 import Headers


class ProtocolError(ConnectionError):
    """The peer violated the protocol, or abandoned the exchange."""


@dataclass
class Request:
    method: bytes
    target: bytes
    # Every Host header and :authority. None of them is in `headers`.
    authorities: list[bytes]
    headers: Headers
    has_body: bool


@dataclass
class Response:
    status: int
    headers: Headers
    reason: bytes = b""
    has_body: bool = True


@dataclass
class End:
    trailers: Headers = field(default_factory=list)


# A head that has a body is followed by bytes and then an End.
Part = Request | Response | bytes | End


class Channel(Protocol):
    """One side of an exchange: the guest's or the server's. Raises OSError if it breaks."""

    async def receive(self) -> Part: ...

    async def send(self, part: Part) -> None:
        """Send a part, and wait until the peer can take more."""

    def on_half_close(self, callback: Callable[[], None] | None) -> None:
        """Set a callback for when the peer stops sending. It may still be reading."""

    def half_close(self) -> None: ...

    def raw_stream(self) -> Stream:
        """Return the underlying stream, after a 101 response."""
