"""A saved instant of a sandbox: a folder whose manifest names its files with their checksums.

Its files never change, so they are shared by hard links, and last as long as anything needs them.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from spacebox.guest import wire
from spacebox.host import files
from spacebox.host.checksums import hashing
from spacebox.model.errors import FailedPreconditionError
from spacebox.node.sandbox.state_file import Record
from spacebox.runtime.base import DEVICES, DISK, MEMORY, PAGES, STATE, VmError
from spacebox.runtime.microvm import pages

MANIFEST = "manifest"
# In the directory of a suspended sandbox. It links to the sandbox's own disk.
SUSPENDED = "suspended"
# All but the disk, which changes as soon as the VM runs.
MEMORY_FILES = (MEMORY, PAGES, DEVICES)

_MAX_DEVICES_BYTES = 64 * 1024 * 1024


class Manifest(BaseModel, frozen=True):
    format: Literal[1] = 1
    record: Record
    agent_protocol: int = wire.PROTOCOL
    # Whether the agent's stream may hold half a frame.
    resync: bool = False
    checksums: dict[str, str]

    @property
    def has_memory(self) -> bool:
        return PAGES in self.checksums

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
            if checksum(folder / name) != expected:
                raise _damaged(name, "does not match its checksum")

    def check_restorable(self, compatibility: dict[str, str]) -> None:
        if self.agent_protocol > wire.PROTOCOL:
            raise _incompatible("its agent is newer than this server")
        for name, then in self.record.compatibility.items():
            if (now := compatibility.get(name)) != then:
                raise _incompatible(f"its {name} was {then[:80]}, and here it is {str(now)[:80]}")


def store_memory(directory: Path, changes: pages.Changes, size: int, folder: Path) -> None:
    """Of the paused VM that lives in `directory`."""
    if not (base := directory / MEMORY).exists():  # It booted cold, so its base is all zeros.
        files.create_sparse(base, size)
        base.chmod(0o444)
    files.link_or_copy(base, folder / MEMORY)
    try:
        pages.pack(changes, base, folder / PAGES)
    except (ProcessLookupError, FileNotFoundError):  # It is read through /proc.
        raise VmError("the VM ended while its memory was being saved") from None
    with (directory / STATE).open("rb") as written:  # A copy, since the VMM can still write there.
        if not 0 < len(state := written.read(_MAX_DEVICES_BYTES)) < _MAX_DEVICES_BYTES:
            raise VmError("the VMM did not save the state of its devices")
    (folder / DEVICES).write_bytes(state)


def flatten(folder: Path) -> None:
    """Make the saved memory a base of its own, which any number of VMs can share."""
    merged = folder / "merged"
    files.copy_sparse(folder / MEMORY, merged)
    pages.merge(folder / PAGES, merged)
    files.unlink(folder / MEMORY)
    merged.rename(folder / MEMORY)
    (folder / PAGES).unlink()
    (folder / PAGES).touch()


def seal(folder: Path, record: Record, *, resync: bool) -> Manifest:
    """Write the manifest. Once this returns, the folder would survive a power cut."""
    present = [name for name in (*MEMORY_FILES, DISK) if (folder / name).exists()]
    for name in present:
        if name != DISK and (folder / name).stat().st_mode & 0o222:
            (folder / name).chmod(0o444)
    with ThreadPoolExecutor(1) as thread:  # The disk writes while we hash.
        syncs = thread.map(files.sync, list(folder.iterdir()))
        checksums = {name: checksum(folder / name) for name in present}
        list(syncs)
    if record.checksums and MEMORY in checksums:  # Its base may be new: merged, or all zeros.
        linked = record.checksums | {MEMORY: checksums[MEMORY]}
        record = record.model_copy(update={"checksums": linked})
    (manifest := Manifest(record=record, resync=resync, checksums=checksums)).write(folder)
    return manifest


def checksum(path: Path) -> str:
    """It is the same however a copy lays out its holes, and costs nothing for them."""
    if path.name == MEMORY:  # A base is large, shared and never changed, so it is read once.
        return hashing.checksum(path, sparse=True)
    return hashing.read_sparse(path)


def _damaged(name: str, how: str) -> FailedPreconditionError:
    message = f"the snapshot is damaged: its file `{name}` {how}"
    return FailedPreconditionError(message, reason="snapshot_damaged")


def _incompatible(why: str) -> FailedPreconditionError:
    message = f"the snapshot's memory can't be restored on this host: {why}"
    return FailedPreconditionError(message, reason="snapshot_incompatible")
