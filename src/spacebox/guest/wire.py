"""Framing between the host and the agent. No I/O here: bytes in, frames out.

The host sends requests, and the agent sends exactly one reply to each, under the same id. No other
flow control is needed: neither side holds more than the host has asked for.

    START | id | header length | data length | JSON header | data | END

A server can die in the middle of a frame, and the stream may not tell the agent so. Each
connection is therefore a new epoch. The host first sends PADDING: enough zeros to complete any
half frame, which then lacks its END and is dropped. Then it says hello with a nonce. The agent
forgets the old epoch's replies and answers with `resync_marker(nonce)`, and the host skips
whatever comes before that.
"""

import json
import struct
from typing import Any, NamedTuple

PROTOCOL = 1
MAX_BODY = 2 * 1024 * 1024
MAX_DATA = 1024 * 1024
MAX_CHUNKS = 1024
# A long poll is answered within this time even with no news, so silence always means a fault.
LONG_POLL_SECONDS = 5.0

_START = 0xF5
_END = 0xF6
_PREFIX = struct.Struct("<BIII")
_CHUNK = struct.Struct("<BI")
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode

PADDING_BYTES = _PREFIX.size + MAX_BODY + 1
CHUNK_OVERHEAD = _CHUNK.size


class WireError(Exception):
    """The peer sent an invalid frame, or a message is too large to send."""


class Frame(NamedTuple):
    id: int
    header: dict[str, Any]
    data: bytes


def resync_marker(nonce: str) -> bytes:
    return b"\xf7spacebox:" + nonce.encode()


def encode_json(value: dict[str, Any]) -> bytes:
    return _to_json(value).encode(errors="replace")


def encode(request_id: int, header: dict[str, Any], data: bytes = b"") -> bytes:
    text = encode_json(header)
    if len(text) + len(data) > MAX_BODY:
        raise WireError(f"a message may hold at most {MAX_BODY} bytes")
    prefix = _PREFIX.pack(_START, request_id, len(text), len(data))
    return b"".join((prefix, text, data, bytes([_END])))


class Decoder:
    """Splits a byte stream into frames. Only the agent's decoder accepts padding."""

    def __init__(self, *, padded: bool) -> None:
        self._padded = padded
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> None:
        self._buffer += data

    def clear(self) -> None:
        self._buffer.clear()

    def next_frame(self) -> Frame | None:
        buffer = self._buffer
        while True:
            if self._padded and buffer[:1] == b"\0":
                start = buffer.find(_START)
                del buffer[: start if start >= 0 else len(buffer)]
            if len(buffer) < _PREFIX.size:
                return None
            start, request_id, header_size, data_size = _PREFIX.unpack_from(buffer)
            if start != _START:
                raise WireError("bytes that are not a frame")
            if header_size + data_size > MAX_BODY:
                raise WireError(f"a frame of more than {MAX_BODY} bytes")
            middle = _PREFIX.size + header_size
            end = middle + data_size
            if len(buffer) <= end:
                return None
            with memoryview(buffer) as view:
                header, data = bytes(view[_PREFIX.size : middle]), bytes(view[middle:end])
            whole = buffer[end] == _END
            del buffer[: end + 1]
            if whole:
                return Frame(request_id, _parse_header(header), data)
            if not self._padded:
                raise WireError("a frame without its end")


def _parse_header(text: bytes) -> dict[str, Any]:
    try:
        header = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise WireError("a header that is not JSON") from error
    if not isinstance(header, dict):
        raise WireError("a header that is not an object")
    return header


def pack_chunk(stream: int, data: bytes) -> bytes:
    """Encode one piece of a command's output. `stream` is its descriptor, 1 or 2."""
    return _CHUNK.pack(stream, len(data)) + data


def unpack_chunks(packed: bytes) -> list[tuple[int, bytes]]:
    chunks: list[tuple[int, bytes]] = []
    position = 0
    while position < len(packed):
        if len(chunks) == MAX_CHUNKS:
            raise WireError(f"more than {MAX_CHUNKS} chunks at once")
        if position + _CHUNK.size > len(packed):
            raise WireError("output that is cut short")
        stream, size = _CHUNK.unpack_from(packed, position)
        position += _CHUNK.size + size
        if stream not in (1, 2) or size == 0 or position > len(packed):
            raise WireError("output that is not a chunk")
        chunks.append((stream, packed[position - size : position]))
    return chunks
