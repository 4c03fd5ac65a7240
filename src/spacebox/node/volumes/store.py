"""The volumes' files on this host. Control's holds say who may use one, and this trusts them.

A sandbox gets a hard link to a volume's data, so that a create costs the same whatever that holds.
In a cluster these folders are a cache of the versions in storage.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol
from weakref import WeakValueDictionary

from spacebox.host import files
from spacebox.host.disk import space
from spacebox.model.errors import FailedPreconditionError
from spacebox.model.ids import check_uuid
from spacebox.model.sandbox.spec import VolumeMount
from spacebox.node.volumes.folder import VolumeFolder, VolumeRecord
from spacebox.node.volumes.journal import JournalReplayer
from spacebox.runtime.base import Runtime


class VolumeArchive(Protocol):
    """A cluster's storage."""

    async def fetch(self, volume_id: str, version: int, folder: Path) -> None: ...

    async def publish(self, volume_id: str, version: int, folder: Path) -> None: ...


@dataclass(frozen=True)
class Prepared:
    """Volumes that are ready to be linked."""

    # By drive.
    sources: dict[str, Path] = field(default_factory=dict)
    # Each with the size that its filesystem has.
    mounts: list[VolumeMount] = field(default_factory=list)


@dataclass(frozen=True)
class WrittenFile:
    """A writable volume as a stopped sandbox has it."""

    path: Path
    size_mib: int
    clean: bool


class VolumeStore:
    def __init__(self, directory: Path, runtime: Runtime, replayer: JournalReplayer) -> None:
        self.archive: VolumeArchive | None = None
        self._directory = directory
        self._runtime = runtime
        self._replayer = replayer
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._in_use: Counter[str] = Counter()

    @property
    def ids(self) -> list[str]:
        return [folder.name for folder in self._directory.glob("[!.]*")]

    def folder(self, volume_id: str) -> VolumeFolder:
        return VolumeFolder(self._directory / check_uuid(volume_id, "volume_id"))

    @asynccontextmanager
    async def prepared(
        self, wanted: dict[str, VolumeMount], writer: str | None
    ) -> AsyncIterator[Prepared]:
        """Get volumes ready, by drive, for the body to link. With no `writer`, none is written."""
        found = Prepared()
        with ExitStack() as stack:
            # Readers come first, since a clone starts as a copy of one.
            for drive, mount in sorted(wanted.items(), key=lambda each: each[1].writes):
                stack.enter_context(self._pinned(mount.volume_id))
                folder = self.folder(mount.volume_id)
                if mount.private:  # It is new, and the sandbox's link will be its only one.
                    stack.callback(files.remove_tree, folder.path)
                async with self._lock(mount.volume_id):
                    record = await self._prepare(folder, mount, writer)
                found.sources[drive] = folder.data
                found.mounts.append(replace(mount, size_mib=record.size_mib))
            yield found

    async def take_back(
        self, sandbox_id: str, mount: VolumeMount, version: int, file: WrittenFile | None
    ) -> int | None:
        """Store a writer's volume as `version`. Returns the bytes used, or None if it never had it.

        There is no `file` if the sandbox is gone, or if this is repeated.
        """
        folder, taken_by = self.folder(mount.volume_id), (sandbox_id, mount.version)
        async with self._lock(mount.volume_id):
            if file:
                await asyncio.to_thread(folder.keep, file.path)
                record = VolumeRecord(
                    version=None, size_mib=file.size_mib, clean=file.clean, taken_by=taken_by
                )
            elif (found := folder.read()) and found.taken_by == taken_by:
                record = found
            else:
                return None
            await asyncio.to_thread(folder.write, record, version=version)
            if self.archive:
                await self.archive.publish(mount.volume_id, version, folder.path)
            return space.allocated(folder.data)

    async def delete(self, volume_id: str) -> None:
        async with self._lock(volume_id):
            if not self._in_use[volume_id]:
                await asyncio.to_thread(files.remove_tree, self.folder(volume_id).path)

    async def _prepare(
        self, folder: VolumeFolder, mount: VolumeMount, writer: str | None
    ) -> VolumeRecord:
        record, taken_by = folder.read(), (writer, mount.version)
        is_current = record and (record.version == mount.version or record.taken_by == taken_by)
        if record is None or (self.archive and not is_current):
            record = await self._obtain(folder, mount)
        if writer and mount.writes:
            await asyncio.to_thread(folder.unshare)
            taken = {"version": None, "clean": False, "taken_by": taken_by}
            return await asyncio.to_thread(folder.write, record, **taken)
        if not record.clean:
            await self._replayer.replay(folder, mount)
            return await asyncio.to_thread(folder.write, record, clean=True)
        return record

    async def _obtain(self, folder: VolumeFolder, mount: VolumeMount) -> VolumeRecord:
        if not mount.version:
            await asyncio.to_thread(self._make_first_version, folder, mount)
        elif self.archive:
            await asyncio.to_thread(files.remove_tree, folder.path)
            await self.archive.fetch(mount.volume_id, mount.version, folder.path)
        if (record := folder.read()) is None:
            raise FailedPreconditionError(
                f"the files of the volume {mount.name} are missing from the host. Put them back "
                "from a backup, or delete the volume",
                reason="volume_missing",
            )
        return record

    def _make_first_version(self, folder: VolumeFolder, mount: VolumeMount) -> None:
        incoming, size_mib = folder.incoming(), mount.size_mib
        if mount.copy_of:
            files.copy_sparse((source := self.folder(mount.copy_of)).data, incoming)
            size_mib = found.size_mib if (found := source.read()) else 0
        else:
            self._runtime.format_disk(incoming, size_mib)
        folder.commit(incoming)
        folder.write(VolumeRecord(version=0, size_mib=size_mib, clean=True))

    def _lock(self, volume_id: str) -> asyncio.Lock:
        return self._locks.setdefault(volume_id, asyncio.Lock())

    @contextmanager
    def _pinned(self, volume_id: str) -> Iterator[None]:
        self._in_use[volume_id] += 1
        try:
            yield
        finally:
            self._in_use -= Counter([volume_id])
