"""The many forms in which a caller can hand us bytes."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable
from functools import partial
from typing import IO

from spacebox.client.transport.io import Io

CHUNK_BYTES = 1024 * 1024

Data = str | bytes | bytearray | memoryview
DataSource = Data | IO[bytes] | IO[str] | Iterable[bytes | str] | AsyncIterable[bytes | str]


def as_bytes(data: Data) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(memoryview(data))


async def chunks_of(source: DataSource, io: Io) -> AsyncIterator[bytes]:
    if isinstance(source, Data):
        whole = as_bytes(source)
        for start in range(0, len(whole), CHUNK_BYTES):
            yield whole[start : start + CHUNK_BYTES]
    elif isinstance(source, AsyncIterable):
        async for item in source:
            yield as_bytes(item)
    elif hasattr(source, "read"):
        # read1 returns what a pipe has now, where read would wait for a whole chunk.
        read = partial(getattr(source, "read1", source.read), CHUNK_BYTES)
        while chunk := await io.blocking(read):
            yield as_bytes(chunk)
    else:
        items = iter(source)
        while (following := await io.blocking(partial(next, items, None))) is not None:
            yield as_bytes(following)
