"""One connection from the host: a request, then its replies, each a line of JSON."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

MAX_LINE_BYTES = 16 * 1024 * 1024
# The host refuses a line with more than 500,000 of these.
_MAX_SEPARATORS = 400_000
_SEPARATORS = ",[{"
_STALL_SECONDS = 300
_HEALTHY = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"

Json = dict[str, Any]


class RequestError(Exception):
    def __init__(self, code: str, message: str, **details: str) -> None:
        super().__init__(message)
        self.reply = {"code": code, "message": message[:4000], "details": details}


class TooLargeError(Exception):
    pass


class HostConnection:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_STALL_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.disconnected = False
        self._muted = False
        self._unsent = bytearray()

    def request(self) -> Json | None:
        with self.connection.makefile("rb") as stream:
            line = stream.readline(MAX_LINE_BYTES)
        if line.startswith(b"GET /health "):  # Ready checks that were written for E2B ask this.
            self.connection.sendall(_HEALTHY)
        return json.loads(line) if line.startswith(b"{") else None

    def add(self, kind: str, /, **fields: Any) -> None:
        """Queue a reply for the next `flush`."""
        line = _encode({"type": kind, **fields})
        if _separators(line) > _MAX_SEPARATORS:
            line = _encode_escaped({"type": kind, **fields})
        data = line.encode(errors="replace")
        if len(data) >= MAX_LINE_BYTES or _separators(line) > _MAX_SEPARATORS:
            raise TooLargeError
        self._unsent += data + b"\n"
        if len(self._unsent) > 64 * 1024:
            self.flush()

    @contextmanager
    def muted(self) -> Iterator[None]:
        self._muted = True
        try:
            yield
        finally:
            self.flush()
            self._muted = False

    def flush(self) -> None:
        try:
            if self._unsent and not (self.disconnected or self._muted):
                self.connection.sendall(self._unsent)
        except OSError:
            self.disconnected = True
        self._unsent.clear()


def _separators(line: str) -> int:
    return sum(map(line.count, _SEPARATORS))


def _encode(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return _encode(json.loads(json.dumps(value), parse_constant=lambda _: None))


def _encode_escaped(value: Any, depth: int = 2) -> str:
    """Encode with the separators in strings escaped, so the host doesn't count them."""
    if isinstance(value, str):
        return _encode(value).translate({ord(each): f"\\u{ord(each):04x}" for each in _SEPARATORS})
    if isinstance(value, dict) and depth:
        members = (f"{_encode(k)}:{_encode_escaped(v, depth - 1)}" for k, v in value.items())
        return "{" + ",".join(members) + "}"
    return _encode(value)
