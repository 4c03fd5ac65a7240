"""The folder that a suspend or a snapshot writes, and its manifest of files and checksums.

Its files never change, so they are shared by hard links, and last as long as anything needs them.
"""

import hashlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from spacebox.guest import wire
from spacebox.host import files
from spacebox.host.checksums import hashing
from spacebox.model.errors import FailedPreconditionError
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.drives import DISKS, disks_in

MANIFEST = "manifest"
# In the directory of a suspended sandbox. It links to the sandbox's own disk and volumes.
SUSPENDED = "suspended"


class Manifest(BaseModel, frozen=True):
    format: Literal[1] = 1
    record: Record
    agent_protocol: int = wire.PROTOCOL
    # Whether the agent's stream may hold half a frame.
    resync: bool = False
    checksums: dict[str, str]

    @property
    def checkpoint_files(self) -> list[str]:
        """The files that hold the guest's memory, in its runtime's format."""
        return [name for name in self.checksums if name not in DISKS]

    @property
    def disks(self) -> list[str]:
        """The disk, and the writable volumes."""
        return [name for name in self.checksums if name in DISKS]

    @property
    def shared_files(self) -> list[str]:
        """The checkpoint's files that other checkpoints may link to."""
        return [name for name in self.checkpoint_files if name in self.record.layout.shared]

    @property
    def own_files(self) -> list[str]:
        """The checkpoint's files that it shares with no other."""
        return [name for name in self.checkpoint_files if name not in self.record.layout.shared]

    @property
    def has_memory(self) -> bool:
        return bool(self.checkpoint_files)

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            digest, _, text = (folder / MANIFEST).read_bytes().partition(b"\n")
        except FileNotFoundError:
            raise _damaged(MANIFEST, "is missing") from None
        if digest != hashlib.sha256(text).hexdigest().encode():
            raise _damaged(MANIFEST, "does not match its checksum")
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            raise _incompatible("a newer spacebox wrote it") from None

    def write(self, folder: Path) -> None:
        text = self.model_dump_json().encode()
        digest = hashlib.sha256(text).hexdigest().encode()
        files.write_atomic(folder / MANIFEST, digest + b"\n" + text)

    def verify(self, folder: Path) -> None:
        for name, expected in self.checksums.items():
            if not (folder / name).exists():
                raise _damaged(name, "is missing")
            if checksum(folder / name, shared=name in self.shared_files) != expected:
                raise _damaged(name, "does not match its checksum")

    def check_restorable(self, compatibility: dict[str, str]) -> None:
        if self.agent_protocol > wire.PROTOCOL:
            raise _incompatible("its agent is newer than this server")
        for name, then in self.record.compatibility.items():
            if (now := compatibility.get(name)) != then:
                raise _incompatible(f"its {name} was {then[:80]}, and here it is {str(now)[:80]}")


def seal(
    folder: Path, record: Record, checkpoint_files: Collection[str], *, resync: bool
) -> Manifest:
    """Write the manifest. Once this returns, the folder would survive a power cut."""
    for name in checkpoint_files:
        if (folder / name).stat().st_mode & 0o222:
            (folder / name).chmod(0o444)
    shared = [name for name in checkpoint_files if name in record.layout.shared]
    with ThreadPoolExecutor(1) as thread:  # Sync the files while we hash them.
        syncs = thread.map(files.sync, list(folder.iterdir()))
        checksums = {
            name: checksum(folder / name, shared=name in shared)
            for name in (*checkpoint_files, *disks_in(folder))
        }
        list(syncs)
    if record.checksums:  # The checkpoint may have made new shared files.
        linked = record.checksums | {name: checksums[name] for name in shared}
        record = record.model_copy(update={"checksums": linked})
    manifest = Manifest(record=record, resync=resync, checksums=checksums)
    manifest.write(folder)
    return manifest


def checksum(path: Path, *, shared: bool = False) -> str:
    """Hash a file. Holes cost nothing, and the result does not depend on where they are."""
    if shared:  # Such a file is large and never changes, so its checksum is cached.
        return hashing.checksum(path, sparse=True)
    return hashing.read_sparse(path)


def _damaged(name: str, how: str) -> FailedPreconditionError:
    message = f"the snapshot is damaged: its file `{name}` {how}"
    return FailedPreconditionError(message, reason="snapshot_damaged")


def _incompatible(why: str) -> FailedPreconditionError:
    message = f"the snapshot's memory can't be restored on this host: {why}"
    return FailedPreconditionError(message, reason="snapshot_incompatible")
