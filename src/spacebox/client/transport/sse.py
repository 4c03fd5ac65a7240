"""Parses server-sent events from bytes. It does no I/O."""

import json
from typing import Any, NamedTuple


class Event(NamedTuple):
    id: str | None
    data: dict[str, Any]


class Parser:
    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._id: str | None = None
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[Event]:
        """Return the events that `chunk` completes."""
        self._partial.append(chunk)
        if b"\n" not in chunk:  # Joining at each chunk would make a long line quadratic.
            return []
        *lines, rest = b"".join(self._partial).split(b"\n")
        self._partial = [rest]
        events = []
        for line in lines:
            name, _, value = line.removesuffix(b"\r").partition(b":")
            if name == b"data":
                self._data.append(value)
            elif name == b"id":
                self._id = value.strip().decode()
            elif line in (b"", b"\r") and self._data:
                events.append(Event(self._id, json.loads(b"\n".join(self._data))))
                self._id, self._data = None, []
        return events
