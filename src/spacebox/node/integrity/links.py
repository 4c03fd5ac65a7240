"""The hard links that a sandbox or a snapshot holds to its images, datasets and base memory.

Their checksums are in its record, so they go wherever it does: into snapshots, forks and backups.
"""

import asyncio
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import structlog

from spacebox.host import files
from spacebox.host.checksums import folders, verify
from spacebox.host.checksums.verify import Checksums, Faults
from spacebox.images.templates import IMAGE
from spacebox.model.errors import FailedPreconditionError
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.drives import DISKS, READ_ONLY_DRIVES

log = structlog.get_logger()

# What a disk was made on. Only the same bytes will do.
CONTENT_FILES = (IMAGE, *READ_ONLY_DRIVES)
# An operator puts this file in a sandbox's directory to boot it once, and rescue what is on it.
BOOT_ANYWAY = "boot-anyway"
IMAGE_DAMAGED, SNAPSHOT_DAMAGED = DAMAGE_REASONS = ("image_damaged", "snapshot_damaged")

_ASK_DOCTOR = "On the host, `spacebox doctor` says how to recover it"

# Files that may have the bytes that are wanted, each after its recorded checksum.
Copies = Iterable[tuple[str, Path]]


def only(checksums: Mapping[str, str], names: Collection[str]) -> Checksums:
    return {name: checksum for name, checksum in checksums.items() if name in names}


def copies_in(cached: Iterable[Path]) -> Iterator[tuple[str, Path]]:
    for folder in cached:
        with suppress(folders.DamagedError):
            for name, checksum in (folders.recorded(folder) or {}).items():
                yield checksum, folder / name


async def repair(directory: Path, expected: Checksums, copies: Copies) -> Faults:
    """Replace damaged files where a sound copy has the same checksum. Returns what is left."""
    if not (found := await verify.find_faults(directory, expected)):
        return found
    for checksum, source in await asyncio.to_thread(list, copies):
        for name in [name for name in found if expected[name] == checksum]:
            if not await verify.find_faults(source.parent, {source.name: checksum}):
                await asyncio.to_thread(replace, source, directory / name)
                log.warning("a damaged file was replaced", path=str(directory / name))
                del found[name]
    for name, fault in found.items():
        log.error("a file is damaged", path=str(directory / name), why=fault)
    return found


def replace(source: Path, target: Path) -> None:
    """Blocks. A disk is copied, since its sandbox will write to it."""
    if target.exists() and target.samefile(source):
        return
    files.unlink(incoming := target.with_name(f"{target.name}.incoming"))
    try:
        (files.copy_sparse if target.name in DISKS else files.link_or_copy)(source, incoming)
        files.sync(incoming)
        files.rename(incoming, target)
    finally:
        files.unlink(incoming)
    files.sync(target.parent)


async def check_savable(directory: Path, record: Record) -> None:
    """Saved memory could never be restored over damaged files, and must not vouch for them."""
    layout = record.layout
    needed = only(record.checksums, (*layout.mounted, *layout.shared, *CONTENT_FILES))
    if found := await verify.find_faults(directory, needed):
        raise FailedPreconditionError(
            f"the sandbox's memory can't be saved: {verify.describe(found)}. Copy out what you "
            f"need; a stop keeps its disk. {_ASK_DOCTOR}",
            reason=IMAGE_DAMAGED,
        )


def cannot_boot(found: Faults) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"what the sandbox's disk was made on is damaged: {verify.describe(found)}. "
        f"The disk is kept. {_ASK_DOCTOR}",
        reason=IMAGE_DAMAGED,
    )


def cannot_wake(found: Faults) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"the snapshot is damaged: {verify.describe(found)}. "
        "`spacebox start` boots a sandbox from its disk, without its memory",
        reason=SNAPSHOT_DAMAGED,
    )
