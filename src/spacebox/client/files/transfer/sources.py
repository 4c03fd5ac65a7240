"""Turns a caller's data into chunks of bytes, and counts them for progress and limits."""

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import IO

from spacebox.client.files.transfer.download_limits import DownloadLimits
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


# Gets the bytes so far, and the total if it is known. In the async SDK it may be a coroutine.
OnProgress = Callable[[int, int | None], object]


@dataclass(frozen=True)
class Meter:
    on_progress: OnProgress | None = None
    total: int | None = None
    limits: DownloadLimits | None = None

    async def count(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Pass chunks through and report progress: first 0, and last a count equal to the total."""
        done = 0
        await self._report(done, self.total)
        async for chunk in chunks:
            done += len(chunk)
            if self.limits:
                self.limits.check_bytes(done)
            yield chunk
            if done != self.total:
                await self._report(done, self.total if done < (self.total or 0) else None)
        await self._report(done, done)

    async def _report(self, done: int, total: int | None) -> None:
        outcome = self.on_progress(done, total) if self.on_progress else None
        if inspect.isawaitable(outcome):
            await outcome
