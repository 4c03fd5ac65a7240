"""The build cache: files stored by their digest, and JSON entries that map keys to them."""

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


def owner_folder(owner: str) -> str:
    return hashlib.sha256(owner.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Cache:
    """One organization's cache. A build links the files that it uses, so eviction can't hurt it."""

    directory: Path
    max_file_mib: int

    async def has(self, digest: str) -> bool:
        """Whether the file is here and intact. A damaged one is deleted, as if it were evicted."""
        path = self.directory / digest
        found = await verify.find_faults(self.directory, {digest: hashing.SHA256 + digest})
        if found and path.exists():
            log.warning("a file in the build cache is damaged", path=str(path), why=found[digest])
            await asyncio.to_thread(files.unlink, path)
        return not found and _touch(path)

    async def borrow(self, digest: str, work: Path) -> Path | None:
        if await self.has(digest) and not (work / digest).exists():
            with suppress(FileNotFoundError):  # It has just been evicted.
                files.link_or_copy(self.directory / digest, work / digest)
        return work / digest if (work / digest).exists() else None

    async def recall(self, key: str, work: Path) -> Note | None:
        """Return the entry if its file is still here, and link that into `work` by its digest."""
        with suppress(FileNotFoundError, ValueError, KeyError):
            path = self.directory / f"{key}.json"
            entry: Note = json.loads(path.read_bytes())
            checksum = entry.pop("checksum", None)  # The first release wrote none.
            intact = checksum in (None, key_of(entry))
            if intact and await self.borrow(entry["digest"], work) and _touch(path):
                return entry
        return None

    def remember(self, key: str, digest: str, **fields: object) -> Note:
        entry = {"digest": digest, **fields}
        text = json.dumps(entry | {"checksum": key_of(entry)})
        files.write_atomic(self.directory / f"{key}.json", text.encode(), durable=False)
        return entry

    def supersede(self, key: str, digest: str) -> None:
        """Like `remember`, and delete the file that `key` had, which nothing else names."""
        with suppress(FileNotFoundError, ValueError, KeyError):
            old = json.loads((self.directory / f"{key}.json").read_bytes())["digest"]
            if old != digest and old.isalnum():
                files.unlink(self.directory / old)
        self.remember(key, digest)

    async def receive(
        self, data: AsyncIterable[bytes], work: Path, expected: str | None = None
    ) -> str:
        temporary, content, size = work / f"draft-{uuid.uuid4()}", hashlib.sha256(), 0
        try:
            with temporary.open("xb") as file:
                async for piece in data:
                    size += len(piece)
                    if size > self.max_file_mib * MIB:
                        message = f"it is larger than max_image_mib, {self.max_file_mib} MiB"
                        raise InvalidRequestError(message)
                    content.update(piece)
                    with space.reserved(temporary, len(piece), "the data"):
                        await asyncio.to_thread(file.write, piece)
            digest = content.hexdigest()
            if expected not in (None, digest):
                raise InvalidRequestError("the content does not match its digest", field="sha256")
            return await asyncio.to_thread(self.add, temporary, digest)
        finally:
            temporary.unlink(missing_ok=True)

    def add(self, file: Path, digest: str | None = None) -> str:
        """Add `file` to the cache, and rename it to its digest where it is. This blocks."""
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
    """Return the bytes that deleting these would free: files with other links don't count."""
    names, found = Counter[int](), {}
    for folder, _, entries in (step for each in directories for step in os.walk(each)):
        for entry in entries:
            with suppress(OSError):  # A running build may delete it.
                status = Path(folder, entry).lstat()
                names[status.st_ino] += 1
                found[status.st_ino] = status
    return sum(s.st_blocks * 512 for inode, s in found.items() if names[inode] >= s.st_nlink)


def trim(directories: list[Path], limit_bytes: int, *, at_once: bool = False) -> int:
    """Delete the least recently used files of these caches, and return the bytes freed."""
    found = []
    for path in (path for directory in directories for path in directory.glob("*")):
        with suppress(FileNotFoundError):
            status = path.stat()
            # Deleting a file that a release or a build also links to would free nothing.
            found.append((status.st_mtime, status.st_size if status.st_nlink == 1 else 0, path))
    held = before = sum(size for _, size, _ in found)
    for used, size, path in sorted(found):
        if not at_once and (held <= limit_bytes or used > time.time() - _GRACE_SECONDS):
            break
        files.unlink(path)
        held -= size
    return before - held
