"""The many forms in which a caller can hand us bytes."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable
from functools import partial
from typing import IO

from spacebox.client.transport.io import Io

PIECE_BYTES = 1024 * 1024

Data = str | bytes | bytearray | memoryview
Source = Data | IO[bytes] | IO[str] | Iterable[bytes | str] | AsyncIterable[bytes | str]


def as_bytes(data: Data) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(memoryview(data))


async def pieces_of(source: Source, io: Io) -> AsyncIterator[bytes]:
    if isinstance(source, Data):
        whole = as_bytes(source)
        for start in range(0, len(whole), PIECE_BYTES):
            yield whole[start : start + PIECE_BYTES]
    elif isinstance(source, AsyncIterable):
        async for item in source:
            yield as_bytes(item)
    elif hasattr(source, "read"):
        # read1 returns what a pipe has now, where read would wait for a whole piece.
        read = partial(getattr(source, "read1", source.read), PIECE_BYTES)
        while piece := await io.blocking(read):
            yield as_bytes(piece)
    else:
        items = iter(source)
        while (following := await io.blocking(partial(next, items, None))) is not None:
            yield as_bytes(following)
