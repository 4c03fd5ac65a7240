"""The snapshots, releases and volumes on this node's disk: only a cache of those in storage."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

import structlog

from spacebox.blobs.transfers import Transfers
from spacebox.config.paths import Paths
from spacebox.host.checksums import folders as checked
from spacebox.host.checksums import verify
from spacebox.model.cluster import SNAPSHOTS, TEMPLATES
from spacebox.model.errors import FailedPreconditionError, NotFoundError
from spacebox.model.ids import check_id, is_id
from spacebox.model.templates.builds import is_stored
from spacebox.node.cluster.volume_archive import StoredVolumes
from spacebox.node.integrity import links, unrecorded
from spacebox.node.local import LocalNode
from spacebox.node.sandbox import env_sealing
from spacebox.node.storage.snapshot_format import MANIFEST, Manifest
from spacebox.runtime import drivers

log = structlog.get_logger()


class StorageCache:
    def __init__(self, paths: Paths, node: LocalNode, transfers: Transfers) -> None:
        self.transfers = transfers
        self.paths = paths
        self._node = node
        self._in_use: Counter[str] = Counter()
        self._serializer: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        node.volumes.archive = StoredVolumes(transfers)
        for directory in (paths.templates, paths.volumes):
            directory.mkdir(mode=0o700, exist_ok=True)

    @property
    def snapshots(self) -> list[str]:
        return [folder.name for folder in self.paths.snapshots.glob("[!.]*")]

    @property
    def releases(self) -> list[str]:
        return [folder.name for folder in self.paths.templates.glob("[!.]*")]

    @property
    def volumes(self) -> list[str]:
        """Those that may be dropped. One whose writer is here may not be in storage yet."""
        store = self._node.volumes

        def is_free(volume_id: str) -> bool:
            taken_by = record.taken_by if (record := store.folder(volume_id).read()) else None
            return not (taken_by and (self.paths.sandboxes / taken_by[0]).exists())

        return list(filter(is_free, store.ids))

    @contextmanager
    def pinned(self, key: str) -> Iterator[None]:
        self._in_use[key] += 1
        try:
            yield
        finally:
            self._in_use -= Counter([key])

    @asynccontextmanager
    async def fetched(self, key: str | None) -> AsyncIterator[None]:
        """A snapshot, a release or a dataset. It is here for as long as the body runs."""
        if key is None:
            yield
            return
        with self.pinned(key):
            name, folder = self._place(key)
            async with self._serializer.setdefault(key, asyncio.Lock()):
                if is_new := not folder.exists():
                    await self.transfers.fetch(name, folder)
                    await asyncio.to_thread(self._upgrade, folder)
                with suppress(NotFoundError):  # Whoever uses it will name the damage.
                    await self._mend(name, folder, is_new=is_new)
                os.utime(folder)
            yield

    async def publish(self, key: str) -> None:
        await self.transfers.publish(*self._place(key), shared=_shared_names())

    async def drop(self, keys: Collection[str]) -> None:
        for key in keys:
            async with self._serializer.setdefault(key, asyncio.Lock()):
                if self._in_use[key]:
                    continue
                if is_stored(key):
                    await self._node.builder.remove(key)
                elif is_id("snap", key):
                    await self._node.delete_snapshot(key)
                elif key in self.volumes:
                    await self._node.delete_volume(key)

    async def trim(self, limit_bytes: int, sleeping: Collection[str]) -> list[str]:
        """Drop the least recently used. Returns those of the `sleeping` that should go too."""
        folders = [self._place(key)[1] for key in (*self.snapshots, *self.releases)]
        folders += [self.paths.volumes / each for each in self.volumes]
        folders += [self.paths.sandboxes / each for each in sleeping]
        surplus, held = await asyncio.to_thread(_beyond, folders, limit_bytes)
        await self.drop([name for name in surplus if name not in sleeping])
        await asyncio.to_thread(self.transfers.trim, limit_bytes - held)
        return [name for name in surplus if name in sleeping]

    async def _mend(self, name: str, folder: Path, *, is_new: bool) -> None:
        """Twice, since the first fault may be in the file that lists the others' checksums."""
        for _ in range(2):
            if not (damaged := await _damaged(folder, is_new=is_new)):
                return
            log.warning("a copy is damaged, and is fetched again", path=str(folder), files=damaged)
            await self.transfers.fetch_again(name, folder, damaged)
            await asyncio.to_thread(self._upgrade, folder)

    def _upgrade(self, folder: Path) -> None:
        """Blocks. The first release may have stored it."""
        if not is_stored(folder.name):
            env_sealing.seal_manifest(folder, self._node.vault)
            unrecorded.record_snapshot(self.paths, folder)

    def _place(self, key: str) -> tuple[str, Path]:
        if is_stored(key) and key.partition(":")[2].isalnum():
            return TEMPLATES + key, self.paths.templates / key
        return SNAPSHOTS + key, self.paths.snapshots / check_id("snap", key, "snapshot_id")


def _shared_names() -> set[str]:
    """The names of the files that many bundles may have in common."""
    of_runtimes = (name for each in drivers.layouts() for name in (*each.system, *each.shared))
    return {*links.CONTENT_FILES, *of_runtimes}


async def _damaged(folder: Path, *, is_new: bool) -> list[str]:
    """A fetch has just verified its own files, but only linked to those that bundles share."""
    if is_stored(folder.name):
        try:
            await checked.verified(folder)
        except checked.DamagedError as error:
            # All of it: another node's build of the same release may be the one in storage.
            return sorted({path.name for path in folder.glob("[!.]*")} | error.faults.keys())
        return []
    try:
        manifest = Manifest.read(folder)
    except FailedPreconditionError:
        return [MANIFEST]
    linked = links.only(manifest.record.checksums, manifest.record.image_files)
    saved = links.only(manifest.checksums, manifest.shared_files) if is_new else manifest.checksums
    return [*await verify.find_faults(folder, linked | saved)]


def _beyond(folders: list[Path], limit_bytes: int) -> tuple[list[str], int]:
    """The oldest that don't fit, and the size of the rest. A file that they share counts once."""
    found = []
    for folder in folders:
        with suppress(FileNotFoundError):
            sizes = {s.st_ino: s.st_blocks * 512 for s in map(Path.lstat, folder.rglob("*"))}
            found.append((folder.stat().st_mtime, folder.name, sizes))
    surplus, held, counted = [], 0, set[int]()
    for _, name, sizes in sorted(found, key=lambda each: each[0], reverse=True):
        if held + (more := sum(sizes[inode] for inode in sizes.keys() - counted)) > limit_bytes:
            surplus.append(name)
        else:
            held += more
            counted |= sizes.keys()
    return surplus, held
