"""Helpers for HTTP headers, and an HTTP/1.1 parser for untrusted peers."""

from collections.abc import Iterable
from typing import Any

import h11

# Names keep their original case. The functions below take the name to look for in lower case.
Headers = list[tuple[bytes, bytes]]

MAX_HEAD_BYTES = 64 * 1024
_FRAMING_BYTES = len("HTTP/1.1 200 \r\n\r\n")


class BoundedConnection(h11.Connection):
    """Limits the size of every message head. h11 itself limits only an incomplete one."""

    def __init__(self, role: Any) -> None:
        super().__init__(role, max_incomplete_event_size=MAX_HEAD_BYTES)

    def next_event(self) -> Any:
        event = super().next_event()
        if isinstance(event, h11.Request | h11.Response | h11.InformationalResponse):
            line = event.target if isinstance(event, h11.Request) else event.reason
            fields = sum(len(name) + len(value) + 4 for name, value in event.headers)
            if _FRAMING_BYTES + len(line) + fields > MAX_HEAD_BYTES:
                raise h11.RemoteProtocolError("the head is too large", 431)
        return event


def values(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> list[bytes]:
    return [value for each, value in headers if each.lower() == name]


def tokens(headers: Headers, name: bytes) -> list[bytes]:
    """Return the items of a comma-separated header, in lower case."""
    items = (item.strip() for value in values(headers, name) for item in value.lower().split(b","))
    return [item for item in items if item]


def without(headers: Headers, *names: bytes) -> Headers:
    return [header for header in headers if header[0].lower() not in names]
