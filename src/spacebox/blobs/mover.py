"""Moves the files of one transfer, a few pieces at a time."""

import asyncio
import itertools
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from spacebox.blobs import pieces
from spacebox.blobs.manifest import Content, Entry
from spacebox.blobs.storage import Storage
from spacebox.blobs.tasks import for_each, in_thread, run_workers
from spacebox.host.disk import space

# A piece in flight takes up to 6 MiB: itself, packed, and in the HTTP client.
CONCURRENCY = 3


class Mover:
    def __init__(self, storage: Storage, slots: asyncio.Semaphore) -> None:
        """`slots` are for the pieces of all transfers, so a small one never waits out a big one."""
        self._storage = storage
        self._slots = slots
        self._own_slots = asyncio.Semaphore(CONCURRENCY)
        self._began = time.monotonic()

    async def read(self, path: Path, *, upload_to: str | None = None) -> Content:
        checksums: dict[int, str] = {}
        numbers, turn = itertools.count(), asyncio.Lock()

        def prepare(piece: bytes) -> tuple[str, bytes]:
            return pieces.checksum(piece), pieces.pack(piece) if upload_to else b""

        async def one() -> bool:
            async with turn:
                if not (piece := await in_thread(next, source, None)):
                    return piece is not None
                number = next(numbers)
            checksums[number], piece = await in_thread(prepare, piece)
            if upload_to:
                if folder := self._storage.folder:  # It may be on the guests' own disk.
                    space.check(folder, len(piece), "a copy in the cluster's storage")
                await self._storage.put(f"{upload_to}/{number}", piece)
            return True

        async def worker() -> None:
            more = True
            while more:
                async with self._slot():
                    more = await one()

        with path.open("rb", 0) as file:
            source, size = pieces.cut(file.fileno()), os.fstat(file.fileno()).st_size
            await run_workers(CONCURRENCY, worker)
        return Content(size=size, pieces=tuple(checksums[each] for each in sorted(checksums)))

    async def download(self, place: str, entry: Entry, path: Path) -> None:
        content = entry.content

        async def one(number: int) -> None:
            async with self._slot():
                packed = await self._storage.get(f"{place}/{number}", pieces.MAX_PACKED_BYTES)
                if packed is None:
                    raise pieces.DamagedError("lacks a piece")
                await in_thread(pieces.unpack, packed, content.pieces[number], fd, content.size)

        most = min(content.size, len(content.pieces) * pieces.MAX_DATA_BYTES)
        with (
            space.reserved(path, most, f"the file `{path.name}` from storage"),
            path.open("xb", 0) as file,
        ):
            await in_thread(os.ftruncate, fd := file.fileno(), content.size)
            await for_each(range(len(content.pieces)), CONCURRENCY, one)
            os.fchmod(fd, entry.mode)
            await in_thread(os.fsync, fd)

    def fail_if_down(self) -> None:
        self._storage.fail_if_down_since(self._began)

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        async with self._own_slots, self._slots:
            self.fail_if_down()
            yield
