"""HTTP messages and channels, independent of the HTTP version."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from spacebox.gateway.transport.streams import Stream

# Names keep the case that they came in.
Headers = list[tuple[bytes, bytes]]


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


def values(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> list[bytes]:
    return [value for each, value in headers if each.lower() == name]


def tokens(headers: Headers, name: bytes) -> list[bytes]:
    """Return the items of a comma-separated header, in lower case."""
    items = (item.strip() for value in values(headers, name) for item in value.lower().split(b","))
    return [item for item in items if item]


def without(headers: Headers, *names: bytes) -> Headers:
    return [header for header in headers if header[0].lower() not in names]
