"""Takes a node's snapshots, and installs one in a sandbox's directory.

A snapshot is a checkpoint (`snapshot_format.py`) with a copy of the disk, and links to all that the
sandbox booted from. Installing one leaves a suspended sandbox, which wakes like any other.
"""

import asyncio
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from spacebox.host import files
from spacebox.host.disk import space
from spacebox.model.ids import check_id, is_id
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.spec import SnapshotInfo
from spacebox.node.integrity import links
from spacebox.node.network.manager import SYNTHETIC_IPS
from spacebox.node.sandbox.hosted import NETWORK_FILES, HostedSandbox
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage import snapshot_format
from spacebox.node.storage.drives import DISK
from spacebox.node.storage.snapshot_format import MANIFEST, SUSPENDED, Manifest

_COPIES_AT_ONCE = 2
INCOMING_DISK = f"{DISK}.incoming"
# The prefix of the id of a backup's own checkpoint.
FOR_BACKUP = "backup"


class Snapshots:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # Few at a time, so that threads and the disk are left for other sandboxes.
        self._copying = asyncio.Semaphore(_COPIES_AT_ONCE)
        directory.mkdir(mode=0o700, exist_ok=True)
        for unfinished in directory.glob(".*"):
            files.remove_tree(unfinished)

    async def take(
        self, sandbox: HostedSandbox, snapshot_id: str, *, shared: bool, memory: bool
    ) -> SnapshotInfo:
        """With `shared`, flatten its memory into a new base that many sandboxes can share."""
        folder = self.folder(snapshot_id)
        if not folder.exists():
            if memory and sandbox.record.state in ("live", "suspended"):
                await links.check_savable(sandbox.directory, sandbox.record)
            size = space.allocated(sandbox.directory / DISK)  # Checked early, to spare the guest.
            space.check(self._directory, size, "a copy of the sandbox's disk")
            (partial := folder.with_name(f".{folder.name}")).mkdir(mode=0o700)
            try:
                async with self._copying:
                    record = sandbox.record
                    saved, resync = await _gather(sandbox, partial)
                    if not memory:
                        while saved:
                            files.unlink(partial / saved.pop())
                    if shared and saved:
                        saved = await asyncio.to_thread(record.driver.flatten, partial)
                        record = record.model_copy(update={"forked": True})
                    await asyncio.to_thread(
                        snapshot_format.seal, partial, record, saved, resync=resync
                    )
                partial.rename(folder)
                await asyncio.to_thread(files.sync, self._directory)
            finally:
                await asyncio.to_thread(files.remove_tree, partial)
        manifest = Manifest.read(folder)
        # A template's base snapshot is not charged to the organization, but a fork's is.
        charged = manifest.checkpoint_files if manifest.record.forked else manifest.own_files
        size = sum(space.allocated(folder / name) for name in (*charged, DISK))
        return SnapshotInfo(manifest.has_memory, size)

    async def delete(self, snapshot_id: str) -> None:
        await asyncio.to_thread(files.remove_tree, self.folder(snapshot_id))

    def manifest(self, snapshot_id: str) -> Manifest:
        return Manifest.read(self.folder(snapshot_id))

    async def verified(self, snapshot_id: str) -> Manifest:
        manifest = Manifest.read(folder := self.folder(snapshot_id))
        async with self._copying:
            await asyncio.to_thread(manifest.verify, folder)
        return manifest

    async def prepare(self, snapshot_id: str, directory: Path) -> Record:
        """Copy its disk in, which may fail for lack of space. Nothing in use is changed."""
        manifest = Manifest.read(folder := self.folder(snapshot_id))
        if not manifest.has_memory:  # Otherwise it is verified as it wakes.
            await self.verified(snapshot_id)
        (incoming := directory / INCOMING_DISK).unlink(missing_ok=True)
        try:
            async with self._copying:
                await asyncio.to_thread(files.copy_sparse, folder / DISK, incoming)
                await asyncio.to_thread(files.sync, incoming)
        except OSError:
            incoming.unlink(missing_ok=True)
            raise
        state = "suspended" if manifest.has_memory else "stopped"
        return manifest.record.model_copy(update={"state": state, "failure": None})

    def install(self, snapshot_id: str, directory: Path) -> None:
        """Put its files in place. Call `prepare` first. The directory must have no instance."""
        manifest = Manifest.read(folder := self.folder(snapshot_id))
        (directory / INCOMING_DISK).replace(directory / DISK)
        # The sandbox's own links may have been replaced since, or be damaged.
        for name in manifest.record.image_files:
            if (directory / name).exists():
                links.replace(folder / name, directory / name)
            else:
                files.link_or_copy(folder / name, directory / name)
        # The sandbox's own file may have forgotten names that the saved guest knows.
        if (folder / SYNTHETIC_IPS).exists():
            files.unlink(directory / SYNTHETIC_IPS)
        _copy_network_files(folder, directory)
        files.remove_tree(suspended := directory / SUSPENDED)
        for name in manifest.record.layout.shared:
            files.unlink(directory / name)
        if manifest.has_memory:
            suspended.mkdir()
            _link((*manifest.checkpoint_files, MANIFEST), folder, suspended)
            _link([DISK], directory, suspended)
            _link(manifest.shared_files, folder, directory)
            files.sync(suspended)

    @staticmethod
    def folder_in(directory: Path, snapshot_id: str) -> Path:
        if is_id(FOR_BACKUP, snapshot_id):  # Named as an unfinished one, so a start removes it.
            return directory / f".{snapshot_id}"
        return directory / check_id("snap", snapshot_id, "snapshot_id")

    def folder(self, snapshot_id: str) -> Path:
        return self.folder_in(self._directory, snapshot_id)


async def _gather(sandbox: HostedSandbox, folder: Path) -> tuple[list[str], bool]:
    """Fill a snapshot's folder. Returns its checkpoint's files, and the manifest's `resync`."""
    directory = sandbox.directory

    def copy_disk() -> None:
        files.copy_sparse(directory / DISK, folder / DISK)
        _copy_network_files(directory, folder)

    _link(sandbox.record.image_files, directory, folder)
    if sandbox.is_live:
        async with sandbox.captured(folder) as (saved, resync):
            await asyncio.to_thread(copy_disk)
        return saved, resync
    saved, resync = [], False
    if sandbox.state is State.SUSPENDED:
        manifest = Manifest.read(directory / SUSPENDED)
        await asyncio.to_thread(manifest.verify, directory / SUSPENDED)
        saved, resync = manifest.checkpoint_files, manifest.resync
        _link(saved, directory / SUSPENDED, folder)
    await asyncio.to_thread(copy_disk)
    return saved, resync


def _link(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        files.link_or_copy(source / name, target / name)


def _copy_network_files(source: Path, target: Path) -> None:
    """A sandbox that is rolled back keeps its own authority, which never changes."""
    for name in NETWORK_FILES:
        if not (target / name).exists():
            with suppress(FileNotFoundError):
                shutil.copy(source / name, target / name)
                if name == SYNTHETIC_IPS and (target / name).stat().st_size:
                    files.sync(target / name)
