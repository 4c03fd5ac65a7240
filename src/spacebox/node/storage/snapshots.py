"""Takes a node's snapshots, and installs one in a sandbox's directory.

A snapshot is a checkpoint (`snapshot_format.py`) with copies of the disk and the writable volumes,
and links to all else that the sandbox has. Installing one leaves a suspended sandbox, which wakes
like any other.
"""

import asyncio
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from spacebox.host import files
from spacebox.host.disk import space
from spacebox.model.errors import CapacityError
from spacebox.model.ids import check_id, is_id
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.spec import SnapshotInfo, merged
from spacebox.node.integrity import links
from spacebox.node.network.manager import SYNTHETIC_IPS
from spacebox.node.sandbox.hosted import NETWORK_FILES, HostedSandbox
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage import snapshot_format
from spacebox.node.storage.drives import DISKS, Sources, disks_in, written_bytes
from spacebox.node.storage.snapshot_format import MANIFEST, SUSPENDED, Manifest
from spacebox.node.volumes.store import Prepared

_COPIES_AT_ONCE = 2
INCOMING = {name: f"{name}.incoming" for name in DISKS}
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
        self,
        sandbox: HostedSandbox,
        snapshot_id: str,
        borrowed: Prepared,
        *,
        shared: bool,
        memory: bool,
    ) -> SnapshotInfo:
        """With `shared`, flatten its memory into a new base that many sandboxes can share."""
        folder = self.folder(snapshot_id)
        if not folder.exists():
            if memory and sandbox.record.state in ("live", "suspended"):
                await links.check_savable(sandbox.directory, sandbox.record)
            size = written_bytes(sandbox.directory)  # Checked early, to spare the guest.
            space.check(self._directory, size, "a copy of the sandbox's disk")
            (partial := folder.with_name(f".{folder.name}")).mkdir(mode=0o700)
            try:
                async with self._copying:
                    record = sandbox.record
                    if borrowed.sources:
                        volumes = merged(record.volumes, borrowed.mounts)
                        record = record.model_copy(update={"volumes": volumes, "flushed": True})
                    saved, resync = await _gather(sandbox, borrowed.sources, partial)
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
        size = sum(space.allocated(folder / name) for name in (*charged, *manifest.disks))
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
        """Copy its disks in, which may fail for lack of space. Nothing in use is changed."""
        manifest = Manifest.read(folder := self.folder(snapshot_id))
        if not manifest.has_memory:  # Otherwise it is verified as it wakes.
            await self.verified(snapshot_id)
        _remove_incoming(directory)
        try:
            async with self._copying:
                for name in manifest.disks:
                    incoming = directory / INCOMING[name]
                    await asyncio.to_thread(files.copy_sparse, folder / name, incoming)
                    await asyncio.to_thread(files.sync, incoming)
        except (OSError, CapacityError):
            _remove_incoming(directory)
            raise
        state = "suspended" if manifest.has_memory else "stopped"
        return manifest.record.model_copy(update={"state": state, "failure": None})

    def install(self, snapshot_id: str, directory: Path) -> None:
        """Put its files in place. Call `prepare` first. The directory must have no instance."""
        manifest = Manifest.read(folder := self.folder(snapshot_id))
        for name in manifest.disks:
            (directory / INCOMING[name]).replace(directory / name)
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
            _link(manifest.disks, directory, suspended)
            _link(manifest.shared_files, folder, directory)
            files.sync(suspended)

    @staticmethod
    def folder_in(directory: Path, snapshot_id: str) -> Path:
        if is_id(FOR_BACKUP, snapshot_id):  # Named as an unfinished one, so a start removes it.
            return directory / f".{snapshot_id}"
        return directory / check_id("snap", snapshot_id, "snapshot_id")

    def folder(self, snapshot_id: str) -> Path:
        return self.folder_in(self._directory, snapshot_id)


async def _gather(
    sandbox: HostedSandbox, borrowed: Sources, folder: Path
) -> tuple[list[str], bool]:
    """Fill a snapshot's folder. Returns its checkpoint's files, and the manifest's `resync`."""
    directory = sandbox.directory

    def copy_disks() -> None:
        for name in {*disks_in(directory), *borrowed}.intersection(DISKS):
            files.copy_sparse(borrowed.get(name, directory / name), folder / name)
        _copy_network_files(directory, folder)

    for name in sandbox.record.image_files:
        files.link_or_copy(borrowed.get(name, directory / name), folder / name)
    if sandbox.is_live:
        async with sandbox.captured(folder) as (saved, resync):
            await asyncio.to_thread(copy_disks)
        return saved, resync
    saved, resync = [], False
    if sandbox.state is State.SUSPENDED:
        manifest = Manifest.read(directory / SUSPENDED)
        await asyncio.to_thread(manifest.verify, directory / SUSPENDED)
        saved, resync = manifest.checkpoint_files, manifest.resync
        _link(saved, directory / SUSPENDED, folder)
    await asyncio.to_thread(copy_disks)
    return saved, resync


def _remove_incoming(directory: Path) -> None:
    for name in INCOMING.values():
        (directory / name).unlink(missing_ok=True)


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
