"""What builds are made from and leave for the next: files by their digest, and notes by key."""

import asyncio
import hashlib
import json
import os
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from spacebox.host import files
from spacebox.host.checksums import checksum_cache, hashing, verify
from spacebox.host.disk import space
from spacebox.model.errors import InvalidRequestError
from spacebox.model.sandbox.spec import MIB

log = structlog.get_logger()

# A client uploads its files some time before the build that needs them begins.
_GRACE_SECONDS = 3600

Note = dict[str, Any]


def key_of(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Cache:
    """One organization's. A build links what it uses into its own directory, out of harm's way."""

    directory: Path
    max_file_mib: int

    async def has(self, digest: str) -> bool:
        """A damaged file is dropped, and then uploaded or built again like an evicted one."""
        path = self.directory / digest
        found = await verify.find_faults(self.directory, {digest: hashing.SHA256 + digest})
        if found and path.exists():
            log.warning("a file in the build cache is damaged", path=str(path), why=found[digest])
            await asyncio.to_thread(files.unlink, path)
        return not found and _touch(path)

    async def borrow(self, digest: str, work: Path) -> Path | None:
        if await self.has(digest) and not (work / digest).exists():
            files.link_or_copy(self.directory / digest, work / digest)
        return work / digest if (work / digest).exists() else None

    async def recall(self, key: str, work: Path) -> Note | None:
        """If its file is still here. That is then in `work`, named by the note's "digest"."""
        with suppress(FileNotFoundError, ValueError, KeyError):
            note: Note = json.loads((path := self.directory / f"{key}.json").read_bytes())
            checksum = note.pop("checksum", None)  # The first release wrote none.
            sound = checksum in (None, key_of(note))
            if sound and await self.borrow(note["digest"], work) and _touch(path):
                return note
        return None

    def remember(self, key: str, digest: str, **facts: object) -> Note:
        note = {"digest": digest, **facts}
        text = json.dumps(note | {"checksum": key_of(note)})
        files.write_atomic(self.directory / f"{key}.json", text.encode(), durable=False)
        return note

    async def receive(
        self, data: AsyncIterable[bytes], work: Path, expected: str | None = None
    ) -> str:
        draft, content, size = work / f"draft-{uuid.uuid4()}", hashlib.sha256(), 0
        try:
            with draft.open("xb") as file:
                async for piece in data:
                    if (size := size + len(piece)) > self.max_file_mib * MIB:
                        message = f"it is larger than max_image_mib, {self.max_file_mib} MiB"
                        raise InvalidRequestError(message)
                    content.update(piece)
                    with space.reserved(draft, len(piece), "the data"):
                        await asyncio.to_thread(file.write, piece)
            if expected not in (None, digest := content.hexdigest()):
                raise InvalidRequestError("the content does not match its digest", field="sha256")
            return await asyncio.to_thread(self.add, draft, digest)
        finally:
            draft.unlink(missing_ok=True)

    def add(self, file: Path, digest: str | None = None) -> str:
        """Blocks. `file` stays in its directory, renamed to the digest."""
        with checksum_cache.metadata_change(file):  # It may be a link to a template's image.
            file.chmod(0o444)
        digest = digest or hashing.checksum(file).removeprefix(hashing.SHA256)
        files.sync(file)
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if verify.faults(self.directory, {digest: hashing.SHA256 + digest}):
            files.unlink(self.directory / digest)
            with suppress(FileExistsError), checksum_cache.metadata_change(file):
                os.link(file, self.directory / digest)
        files.rename(file, file.with_name(digest))
        return digest


def _touch(path: Path) -> bool:
    try:
        with checksum_cache.metadata_change(path, sets_times=True):
            os.utime(path)
    except FileNotFoundError:
        return False
    return True


def own_bytes(directories: list[Path]) -> int:
    """What deleting them would free. So a file counts once, and not if it has a name elsewhere."""
    names, found = Counter[int](), {}
    for folder, _, entries in (step for each in directories for step in os.walk(each)):
        for entry in entries:
            with suppress(OSError):  # A build is at work there.
                status = Path(folder, entry).lstat()
                names[status.st_ino] += 1
                found[status.st_ino] = status
    return sum(s.st_blocks * 512 for inode, s in found.items() if names[inode] >= s.st_nlink)


def trim(directories: list[Path], limit_bytes: int, *, at_once: bool = False) -> int:
    """Delete the least recently used files of these caches. Returns the bytes that they held."""
    found = []
    for path in (path for directory in directories for path in directory.glob("*")):
        with suppress(FileNotFoundError):
            status = path.stat()
            # One that a release or a build also holds would free nothing.
            found.append((status.st_mtime, status.st_size if status.st_nlink == 1 else 0, path))
    held = before = sum(size for _, size, _ in found)
    for used, size, path in sorted(found):
        if not at_once and (held <= limit_bytes or used > time.time() - _GRACE_SECONDS):
            break
        files.unlink(path)
        held -= size
    return before - held
