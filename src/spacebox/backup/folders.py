"""Copies a folder as it was at one instant, with no lock that would hold the server up.

The folder is looked at before and after. If anything has changed, the copy is taken back.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from spacebox.backup.archive import Identity, Writer, identity
from spacebox.backup.index import Content
from spacebox.config.paths import Paths
from spacebox.model.errors import FailedPreconditionError, HostError
from spacebox.node.integrity.scan import Damage
from spacebox.node.sandbox.state_file import Record
from spacebox.node.sandbox.state_machine import PHASE_FILES
from spacebox.node.storage.snapshot_format import SUSPENDED
from spacebox.node.storage.snapshots import INCOMING
from spacebox.node.volumes.folder import VolumeFolder
from spacebox.runtime import drivers

_ATTEMPTS = 3
# These belong to a VM or to an operation, and a restored sandbox has neither.
_TRANSIENT_FILES = {*PHASE_FILES, *INCOMING.values()}

Listing = dict[Path, os.stat_result]


class NotCopiedError(Exception):
    """A folder was not copied. The message is written to follow the folder's name."""


class GoneError(NotCopiedError):
    def __init__(self) -> None:
        super().__init__("had no files")


class NotAtRestError(NotCopiedError):
    """The folder is in use, so only a checkpoint can capture it."""


@dataclass(frozen=True)
class Copy:
    """The directories and files that were copied, by their paths in the home."""

    directories: dict[str, int]
    files: dict[str, Content]
    damage: list[Damage]


def copy(
    writer: Writer,
    folder: Path,
    name: str,
    look: Callable[[Path], Listing],
    check: Callable[[Path], list[Damage]],
) -> Copy:
    """Store `folder` as `name`. `look` lists what to copy, or raises NotCopiedError."""
    for _ in range(_ATTEMPTS):
        position = writer.position
        try:
            before = look(folder)
        except FileNotFoundError:
            if not folder.exists():
                raise GoneError from None
            continue
        with suppress(FileNotFoundError, NotCopiedError):
            found = _store(writer, folder, name, before, check(folder))
            if _versions(look(folder)) == _versions(before):
                return found
        writer.rewind(position)
    raise NotAtRestError("kept changing")


def everything(folder: Path) -> Listing:
    return dict(_walk(folder))


def sandbox_at_rest(folder: Path) -> Listing:
    """A wake rewrites the record before the guest runs, and a boot records its processes first.

    The listing comes before the record is read, so a later listing shows any change of that too.
    """
    listing = everything(folder)
    try:
        record = Record.read(folder)
    except ValidationError:
        raise NotCopiedError("had a record that can't be read") from None
    if record is None:
        raise NotCopiedError("had no record")
    try:
        layout = record.layout
    except FailedPreconditionError:
        raise NotCopiedError("was started by a runtime that this release lacks") from None
    left_out = {*_TRANSIENT_FILES, *layout.scratch}
    if record.state != "suspended":
        if (instance := drivers.find(folder)) and instance.is_alive:
            raise NotAtRestError("was running or paused")
        left_out |= {SUSPENDED, *layout.shared}  # Any such memory is not this disk's.
    return {
        path: status
        for path, status in listing.items()
        if left_out.isdisjoint(path.relative_to(folder).parts[:1])
    }


def volume_at_rest(folder: Path) -> Listing:
    listing = everything(folder)
    if VolumeFolder(folder).writers_file(Paths(home := folder.parent.parent, home).sandboxes):
        raise NotAtRestError("was being written")
    return {path: status for path, status in listing.items() if path.suffix != ".incoming"}


def _store(writer: Writer, folder: Path, top: str, listing: Listing, damage: list[Damage]) -> Copy:
    found = Copy({}, {}, damage)
    for path, status in listing.items():
        name = str(top / path.relative_to(folder))
        if stat.S_ISDIR(status.st_mode):
            found.directories[name] = status.st_mode & 0o777
        else:
            found.files[name] = writer.store(path)
    return found


def _walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    status = path.lstat()
    if stat.S_ISREG(status.st_mode):
        yield path, status
    elif stat.S_ISDIR(status.st_mode):
        yield path, status
        for child in sorted(path.iterdir()):
            yield from _walk(child)
    elif not stat.S_ISSOCK(status.st_mode):  # Those are an instance's.
        raise HostError(f"{path} is neither a file nor a directory, so a backup can't hold it")


def _versions(listing: Listing) -> dict[Path, Identity | None]:
    """A directory's own time moves with the files that we leave out."""
    return {
        path: None if stat.S_ISDIR(status.st_mode) else identity(status)
        for path, status in listing.items()
    }
