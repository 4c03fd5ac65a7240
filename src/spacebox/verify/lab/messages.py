"""Reads and writes HTTP/1.1 for the lab's sites, independently of the gateway's code."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import BinaryIO

Fields = list[tuple[str, str]]


@dataclass
class Request:
    method: str
    target: str
    headers: Fields
    version: str
    secure: bool
    body: bytes = b""
    trailers: Fields = field(default_factory=list)

    def header(self, name: str) -> str | None:
        return next((value for each, value in self.headers if each.lower() == name), None)

    @property
    def text(self) -> str:
        """Everything that a CDN might route by, or that a server might read a key from."""
        return repr((self.target, self.headers, self.trailers))


# A route writes a response. If it returns a true value, the connection is closed.
Route = Callable[[Request, socket.socket], object]


def response(body: bytes | None = b"ok", status: str = "200 OK", **headers: object) -> bytes:
    lines = [f"HTTP/1.1 {status}", *(f"{k.replace('_', '-')}: {v}" for k, v in headers.items())]
    length = [] if body is None else [f"Content-Length: {len(body)}"]
    return "\r\n".join([*lines, *length, "", ""]).encode() + (body or b"")


def answering(body: bytes | None = b"ok", status: str = "200 OK", **headers: object) -> Route:
    return lambda _, connection: connection.sendall(response(body, status, **headers))


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def read_fields(file: BinaryIO) -> Fields:
    rows = iter(lambda: file.readline().decode("latin-1").strip(), "")
    return [(name, value.strip()) for name, _, value in (row.partition(":") for row in rows)]


def read_body(file: BinaryIO, request: Request) -> None:
    if length := request.header("content-length"):
        request.body = file.read(int(length))
    elif request.header("transfer-encoding"):
        while size := int(file.readline(), 16):
            request.body += file.read(size + 2)[:-2]
        request.trailers = read_fields(file)
