"""One HTTP exchange, whichever version carries each of its two legs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from spacebox.gateway.transport.streams import Stream

# Names keep the case that they came in.
Headers = list[tuple[bytes, bytes]]


class ProtocolError(ConnectionError):
    """The peer broke the protocol, or gave up on this exchange."""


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
    """One leg. Its calls raise OSError if it breaks."""

    async def receive(self) -> Part: ...

    async def send(self, part: Part) -> None:
        """Returns once the peer has room for more."""

    def on_hang_up(self, callback: Callable[[], None] | None) -> None:
        """Call this when the peer has closed its sending half, and may or may not be reading."""

    def hang_up(self) -> None: ...

    def take_over(self) -> Stream:
        """The bare connection, after a 101."""


def values(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> list[bytes]:
    return [value for each, value in headers if each.lower() == name]


def tokens(headers: Headers, name: bytes) -> list[bytes]:
    """The items of a comma-separated header, in lower case."""
    items = (item.strip() for value in values(headers, name) for item in value.lower().split(b","))
    return [item for item in items if item]


def without(headers: Headers, *names: bytes) -> Headers:
    return [header for header in headers if header[0].lower() not in names]
