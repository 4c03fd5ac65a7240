"""Request bodies that are unpacked as they arrive: gzip, and the files of a multipart form."""

import zlib
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from spacebox.model.errors import InvalidRequestError
from spacebox.model.sandbox.spec import MIB

_MAX_HEAD_BYTES = 16 * 1024
_GZIP = 16 + zlib.MAX_WBITS


async def gunzipped(body: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(_GZIP)
    try:
        async for piece in body:
            while data := inflater.decompress(piece, MIB):
                piece = inflater.unconsumed_tail
                yield data
            if inflater.unused_data:  # It would keep all the rest in memory.
                break
    except zlib.error:
        raise InvalidRequestError("the body is not valid gzip") from None
    if not inflater.eof or inflater.unused_data:
        raise InvalidRequestError("the body is not one whole gzip stream")


class Form:
    """Call `next_file`, then read all of `content`, until there is no next."""

    def __init__(self, body: AsyncIterator[bytes], content_type: str) -> None:
        self._body = body
        # A part's head as text, the pieces of its content, and None at its end.
        self._parsed: deque[str | bytes | None] = deque()
        self._head = bytearray()
        self._ended = False
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise InvalidRequestError("a multipart body needs a boundary")
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_head,
                "on_header_value": self._on_head,
                "on_header_end": lambda: self._on_head(b"\n", 0, 1),
                "on_headers_finished": self._on_head_end,
                "on_part_data": lambda data, start, end: self._parsed.append(
                    bytes(data[start:end])
                ),
                "on_part_end": lambda: self._parsed.append(None),
                "on_end": lambda: setattr(self, "_ended", True),
            },
        )

    async def next_file(self) -> str | None:
        """Skip to the next file, and return its name, which may be empty."""
        while await self._has_more():
            if isinstance(head := self._parsed.popleft(), str):
                for line in head.split("\n"):
                    if line.lower().startswith(name := "content-disposition"):
                        options = parse_options_header(line[len(name) :])[1]
                        if options.get(b"name") == b"file":
                            return options.get(b"filename", b"").decode(errors="replace")
        return None

    async def content(self) -> AsyncIterator[bytes]:
        while await self._has_more() and isinstance(piece := self._parsed.popleft(), bytes):
            yield piece

    async def _has_more(self) -> bool:
        while not (self._parsed or self._ended):
            if (piece := await anext(self._body, None)) is None:
                raise InvalidRequestError("the multipart body is cut short")
            try:
                self._parser.write(piece)
            except FormParserError:
                raise InvalidRequestError("the body is not valid multipart") from None
        return bool(self._parsed)

    def _on_head(self, data: bytes, start: int, end: int) -> None:
        self._head += data[start:end]
        if len(self._head) > _MAX_HEAD_BYTES:
            raise InvalidRequestError(f"a part's head is larger than {_MAX_HEAD_BYTES} bytes")

    def _on_head_end(self) -> None:
        self._parsed.append(self._head.decode("latin-1"))
        self._head.clear()
