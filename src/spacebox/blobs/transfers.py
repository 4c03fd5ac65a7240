"""Publishes a folder as a bundle, and fetches one."""

import asyncio
import errno
import os
import stat
import tempfile
import time
import uuid
from collections.abc import Collection, Hashable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from spacebox.blobs import layout, manifest
from spacebox.blobs.cache import Cache, identity
from spacebox.blobs.manifest import Content, Entry, Manifest, damaged
from spacebox.blobs.mover import CONCURRENCY, Mover
from spacebox.blobs.pieces import DamagedError
from spacebox.blobs.storage import Storage
from spacebox.blobs.tasks import for_each, in_thread
from spacebox.host import files
from spacebox.model.errors import FailedPreconditionError, NotFoundError, UnavailableError

_MAX_PIECES_IN_FLIGHT = 8
_STAGING = ".fetching-"
_THIS_PROCESS = f"{_STAGING}{uuid.uuid4().hex}-"


class Transfers:
    def __init__(self, storage: Storage, cache: Path) -> None:
        self._storage = storage
        self._cache = Cache(cache)
        self._slots = asyncio.Semaphore(_MAX_PIECES_IN_FLIGHT)
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def publish(self, name: str, folder: Path, shared: Collection[str] = ()) -> None:
        """Store a whole bundle. The files in `shared` must never change."""
        for _ in range(3):
            published = await self._publish(name, folder, shared)
            # A delete of this name takes the pieces of a publish that is under way too.
            stored = await self._storage.listing(layout.own(name))
            own = (entry for entry in published.files.values() if not entry.shared)
            if all(_is_complete(entry.prefix(name), entry.content, stored) for entry in own):
                return
            await self._storage.delete([layout.manifest(name)])
        raise UnavailableError(f"{name} was deleted while it was being stored")

    async def fetch(self, name: str, target: Path, only: Collection[str] | None = None) -> None:
        """`target` appears whole and synced, or not at all. It must not hold anything yet."""
        mover, bundle = Mover(self._storage, self._slots), await self._manifest(name)
        wanted = [file for file in bundle.files if only is None or file in only]

        async def one(file: str) -> None:
            try:
                await self._fetch_file(mover, name, bundle.files[file], staging / file)
            except DamagedError as error:
                await self._manifest(name)  # It may only have been deleted meanwhile.
                raise damaged(name, f"its file `{file}` {error}") from None

        await in_thread(_prepare_target, target)
        staging = Path(tempfile.mkdtemp(prefix=_THIS_PROCESS, dir=target.parent))
        try:
            await for_each(wanted, CONCURRENCY, one)
            await in_thread(_move_into_place, staging, bundle.mode, target)
        finally:
            await in_thread(files.remove_tree, staging)

    async def fetch_again(self, name: str, target: Path, damaged: Collection[str]) -> None:
        """Replace these files of a bundle that was fetched. They stay if that fails."""
        for file in damaged:
            await in_thread(self._cache.forget, target / file)
        fresh = target.with_name(f"{_THIS_PROCESS}{uuid.uuid4().hex}")
        try:
            await self.fetch(name, fresh, only=damaged)
            for file in damaged:
                if (fresh / file).exists():
                    await in_thread(files.rename, fresh / file, target / file)
                else:  # The bundle has no such file.
                    await in_thread(files.unlink, target / file)
            await in_thread(files.sync, target)
        finally:
            await in_thread(files.remove_tree, fresh)

    def trim(self, limit_bytes: int) -> None:
        """Blocks. Files that something else links to cost nothing, and are not counted."""
        self._cache.trim(limit_bytes)

    async def _publish(self, name: str, folder: Path, shared: Collection[str]) -> Manifest:
        mover, entries = Mover(self._storage, self._slots), {}
        modes, earlier = await in_thread(_modes, folder), await self._earlier_files(name)

        async def one(file: str) -> None:
            path, before = folder / file, earlier.get(file)
            if file in shared:
                content = await self._identify(mover, path)
                copy = await self._share(mover, name, path, content)
            elif before and before.content == await mover.read(path):
                content, copy = before.content, before.copy_id
            else:
                copy = uuid.uuid4().hex
                content = await mover.read(path, upload_to=layout.own_copy(name, copy))
            mode = modes[file]
            entries[file] = Entry(content=content, mode=mode, shared=file in shared, copy_id=copy)

        await for_each(modes, CONCURRENCY, one)
        published = Manifest(mode=folder.stat().st_mode & 0o777, files=entries)
        await self._storage.put(layout.manifest(name), published.encode())
        return published

    async def _earlier_files(self, name: str) -> dict[str, Entry]:
        try:
            entries = (await self._manifest(name)).files
        except (NotFoundError, FailedPreconditionError):
            return {}
        return {file: entry for file, entry in entries.items() if not entry.shared}

    async def _identify(self, mover: Mover, path: Path) -> Content:
        async with self._lock("read", identity(path)):
            content = await in_thread(self._cache.content_of, path) or await mover.read(path)
            await in_thread(self._cache.keep, path, content)
            return content

    async def _share(self, mover: Mover, name: str, path: Path, content: Content) -> str:
        """The id of a copy that no collector will take for a day."""
        folder = layout.shared(content.digest)
        async with self._lock("up", folder):
            mover.fail_if_down()
            stored = await self._storage.listing(folder)
            recent = time.time() - layout.REUSE_SECONDS
            for key in sorted(stored, key=stored.__getitem__, reverse=True):
                place, _, last = key.rpartition("/")
                marked = last == layout.MARKER and stored[key] > recent
                if marked and _is_complete(place, content, stored):
                    break
            else:
                place = f"{folder}/{uuid.uuid4().hex}"
                if await mover.read(path, upload_to=place) != content:
                    raise damaged(name, f"its file `{path.name}` has changed")
            await self._storage.put(f"{place}/{layout.MARKER}", b"used")
        return place.rpartition("/")[2]

    async def _fetch_file(self, mover: Mover, name: str, entry: Entry, path: Path) -> None:
        place = entry.prefix(name)
        if not entry.shared:
            await mover.download(place, entry, path)
            return
        async with self._lock("down", entry.content.digest):
            if await in_thread(self._cache.link, entry.content, entry.mode, path):
                return
            try:
                await mover.download(place, entry, path)
            except DamagedError:
                with suppress(UnavailableError):  # So that no new bundle names this copy.
                    await self._storage.delete([f"{place}/{layout.MARKER}"])
                raise
            await in_thread(self._cache.keep, path, entry.content)

    async def _manifest(self, name: str) -> Manifest:
        if (data := await self._storage.get(layout.manifest(name), manifest.MAX_BYTES)) is None:
            raise NotFoundError(f"{name} is not in the cluster's storage")
        return await in_thread(Manifest.decode, data, name)

    def _lock(self, *key: Hashable) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())


def _is_complete(place: str, content: Content, stored: Collection[str]) -> bool:
    return all(f"{place}/{number}" in stored for number in range(len(content.pieces)))


def _modes(folder: Path) -> dict[str, int]:
    modes = {manifest.file_name(path.name): path.lstat().st_mode for path in folder.iterdir()}
    if others := [file for file, mode in modes.items() if not stat.S_ISREG(mode)]:
        raise ValueError(f"a bundle holds only plain files, and {folder / others[0]} is not one")
    return {file: mode & 0o777 for file, mode in modes.items()}


def _prepare_target(target: Path) -> None:
    if target.exists() and any(target.iterdir()):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    for left in target.parent.glob(f"{_STAGING}*"):
        if not left.name.startswith(_THIS_PROCESS):  # By a process that was killed.
            files.remove_tree(left)


def _move_into_place(staging: Path, mode: int, target: Path) -> None:
    staging.chmod(mode | 0o700)
    files.sync(staging)
    try:
        staging.rename(target)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target)) from None
    files.sync(target.parent)
