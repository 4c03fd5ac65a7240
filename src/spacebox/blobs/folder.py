"""Storage in a folder that every machine mounts. obstore's own does not sync what it writes."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

from spacebox.blobs.backend import TransientError
from spacebox.blobs.layout import SCRATCH

T = TypeVar("T")


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    async def put(self, key: str, data: bytes) -> None:
        await _attempt(lambda: self._put(key, data))

    async def get(self, key: str, limit: int) -> bytes | None:
        return await _attempt(lambda: self._get(key, limit))

    async def delete(self, keys: list[str]) -> None:
        await _attempt(lambda: self._delete(keys))

    async def pages(self, folder: str) -> AsyncGenerator[dict[str, float], None]:
        found = self._walk(folder)
        while page := await _attempt(lambda: dict(islice(found, 1000))):
            yield page

    def _put(self, key: str, data: bytes) -> None:
        path, scratch = self._root / key, self._root / SCRATCH / uuid.uuid4().hex
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch.parent.mkdir(exist_ok=True)
        try:
            scratch.write_bytes(data)
            _sync(scratch)
            # If a delete takes the empty folder away just now, the next attempt makes it again.
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
        for parent in Path(key).parents:
            _sync(self._root / parent)

    def _get(self, key: str, limit: int) -> bytes | None:
        with suppress(FileNotFoundError), (self._root / key).open("rb") as file:
            return file.read() if os.fstat(file.fileno()).st_size <= limit else b""
        return None

    def _delete(self, keys: list[str]) -> None:
        for key in keys:
            (self._root / key).unlink(missing_ok=True)
        for folder in {Path(key).parent for key in keys}:
            with suppress(FileNotFoundError):
                _sync(self._root / folder)
            with suppress(OSError):  # As far as they are empty, but for the top one.
                for each in (folder, *folder.parents)[:-2]:
                    (self._root / each).rmdir()

    def _walk(self, folder: str) -> Iterator[tuple[str, float]]:
        """Any error but absence is raised: a collector must not miss a manifest."""
        with suppress(FileNotFoundError):
            for entry in list(os.scandir(self._root / folder)):
                if entry.is_dir(follow_symlinks=False):
                    yield from self._walk(f"{folder}/{entry.name}")
                else:
                    with suppress(FileNotFoundError):
                        yield f"{folder}/{entry.name}", entry.stat().st_mtime


async def _attempt(work: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(work)
    except OSError as error:
        raise TransientError(str(error)) from error


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
