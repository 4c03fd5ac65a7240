"""Caches files' checksums on disk, for all processes that share a cache directory.

An entry is valid while the file's inode, size, mtime and ctime are unchanged. Adding or removing a
hard link also changes ctime, and every create does that, so we do it inside `metadata_change`,
which updates the entry. Any other change of ctime causes the file to be read again.

Entries only save work: one that is missing, torn or unwritable just costs a read.
"""

import fcntl
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from spacebox.config.paths import Paths

_ENTRY_BYTES = 256
_UNKNOWN = "-"
_MAX_AGE_SECONDS = 30 * 24 * 3600


class _Entry(NamedTuple):
    size: int
    mtime: int
    ctime: int
    # The ctime when hashing began. Every change since then was ours.
    since: int
    checksum: str

    def matches(self, status: os.stat_result) -> bool:
        current = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return (self.size, self.mtime, self.ctime) == current


@cache
def directory() -> Path:
    return Paths.from_environment(os.environ).cache / "verified"


def lookup(status: os.stat_result) -> str | None:
    """Return the cached checksum if the file is unchanged. Never waits for a lock."""
    with suppress(OSError), open(_path(status), "rb", 0) as file:
        if (entry := _read(file.fileno())) and entry.matches(status) and entry.checksum != _UNKNOWN:
            return entry.checksum
    return None


def get_or_compute(fd: int, read: Callable[[], str], *, reread: bool) -> str:
    """Return an open file's checksum, calling `read` if none is cached or `reread` is set."""
    started_at = None
    with suppress(OSError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(os.fstat(fd), os.O_CREAT) as entry_fd:
            entry, status = _read(entry_fd), os.fstat(fd)
            if entry is None or not entry.matches(status):
                ctime = status.st_ctime_ns
                entry = _Entry(status.st_size, status.st_mtime_ns, ctime, ctime, _UNKNOWN)
                _write(entry_fd, entry)
            elif entry.checksum != _UNKNOWN and not reread:
                return entry.checksum
            started_at = entry.since
    checksum = read()  # The lock is released, so links can change meanwhile.
    with suppress(OSError), _locked(os.fstat(fd)) as entry_fd:
        if (entry := _read(entry_fd)) and entry.since == started_at and entry.matches(os.fstat(fd)):
            _write(entry_fd, entry._replace(checksum=checksum))
    return checksum


@contextmanager
def metadata_change(path: Path, *, sets_times: bool = False) -> Iterator[None]:
    """Keep the entry valid while the body links, unlinks or renames the file, or `sets_times`."""
    with ExitStack() as stack:
        entry_fd = entry = None
        with suppress(OSError):
            # The descriptor follows a rename, and delays freeing the blocks until after the unlock.
            fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            stack.callback(os.close, fd)
            entry_fd = stack.enter_context(_locked(os.fstat(fd)))
            if (found := _read(entry_fd)) and found.matches(os.fstat(fd)):
                entry = found
        yield
        if entry_fd is None:
            return
        with suppress(OSError):
            if not (status := os.fstat(fd)).st_nlink:
                os.unlink(_path(status))
            elif entry:
                mtime = status.st_mtime_ns if sets_times else entry.mtime
                _write(entry_fd, entry._replace(mtime=mtime, ctime=status.st_ctime_ns))


def prune() -> None:
    """Delete long-unused entries, whose files may have been removed by hand."""
    for entry in directory().glob("*"):
        with suppress(OSError):
            if entry.stat().st_mtime < time.time() - _MAX_AGE_SECONDS:
                entry.unlink()


def _path(status: os.stat_result) -> str:
    return f"{directory()}/{status.st_dev}-{status.st_ino}"


@contextmanager
def _locked(status: os.stat_result, flags: int = 0) -> Iterator[int]:
    entry_fd = os.open(_path(status), os.O_RDWR | flags, 0o600)
    try:
        fcntl.flock(entry_fd, fcntl.LOCK_EX)
        try:
            yield entry_fd
        finally:
            fcntl.flock(
                entry_fd, fcntl.LOCK_UN
            )  # A child that is starting may share the descriptor.
    finally:
        os.close(entry_fd)


def _read(entry_fd: int) -> _Entry | None:
    crc, _, text = os.pread(entry_fd, _ENTRY_BYTES, 0).rstrip().partition(b" ")
    if not text or crc != b"%d" % zlib.crc32(text):
        return None
    size, mtime, ctime, since, checksum = text.decode().split()
    return _Entry(int(size), int(mtime), int(ctime), int(since), checksum)


def _write(entry_fd: int, entry: _Entry) -> None:
    """Overwrite the entry in place, which works even on a full disk."""
    text = " ".join(map(str, entry)).encode()
    os.pwrite(entry_fd, (b"%d %b" % (zlib.crc32(text), text)).ljust(_ENTRY_BYTES), 0)
