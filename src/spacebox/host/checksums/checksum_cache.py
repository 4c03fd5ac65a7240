"""What each file's checksum was when it was last read, shared by all who use one cache.

A note holds while the file's inode, size, mtime and ctime stay as they were. But making or removing
a hard link changes ctime too, as every create does. So we do it inside `metadata_change`, which
moves the note along. A change of ctime that anyone else causes has the file read again.

Notes only save work: one that is missing, torn or can't be written costs a read.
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

_NOTE_BYTES = 256
_UNKNOWN = "-"
_KEPT_SECONDS = 30 * 24 * 3600


class _Note(NamedTuple):
    size: int
    mtime: int
    ctime: int
    # The ctime at which the reading began. Every change since then was ours.
    since: int
    checksum: str

    def fits(self, status: os.stat_result) -> bool:
        return self[:3] == (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def directory() -> Path:
    return Paths.from_environment(os.environ).cache / "verified"


def lookup(status: os.stat_result) -> str | None:
    """The checksum, if the file is as it was then. Never waits for a lock."""
    with suppress(OSError), open(_path(status), "rb", 0) as file:
        if (note := _read(file.fileno())) and note.fits(status) and note.checksum != _UNKNOWN:
            return note.checksum
    return None


def get_or_compute(fd: int, read: Callable[[], str], *, reread: bool) -> str:
    """The checksum of an open file. Unless `reread`, it calls `read` only if no note fits."""
    begun = None
    with suppress(OSError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(os.fstat(fd), os.O_CREAT) as slot:
            note, status = _read(slot), os.fstat(fd)
            if note is None or not note.fits(status):
                ctime = status.st_ctime_ns
                _write(
                    slot, note := _Note(status.st_size, status.st_mtime_ns, ctime, ctime, _UNKNOWN)
                )
            elif note.checksum != _UNKNOWN and not reread:
                return note.checksum
            begun = note.since
    checksum = read()  # With no lock, so that links come and go meanwhile.
    with suppress(OSError), _locked(os.fstat(fd)) as slot:
        if (note := _read(slot)) and note.since == begun and note.fits(os.fstat(fd)):
            _write(slot, note._replace(checksum=checksum))
    return checksum


@contextmanager
def metadata_change(path: Path, *, sets_times: bool = False) -> Iterator[None]:
    """The body links, unlinks or renames the file; or if `sets_times`, sets its times."""
    with ExitStack() as stack:
        slot = note = None
        with suppress(OSError):
            # It follows the file through a rename, and frees its blocks only after the unlock.
            stack.callback(os.close, fd := os.open(path, os.O_PATH | os.O_NOFOLLOW))
            slot = stack.enter_context(_locked(os.fstat(fd)))
            if (found := _read(slot)) and found.fits(os.fstat(fd)):
                note = found
        yield
        if slot is None:
            return
        with suppress(OSError):
            if not (status := os.fstat(fd)).st_nlink:
                os.unlink(_path(status))
            elif note:
                mtime = status.st_mtime_ns if sets_times else note.mtime
                _write(slot, note._replace(mtime=mtime, ctime=status.st_ctime_ns))


def prune() -> None:
    """Drop those that have long been unused: their files may have been removed by hand."""
    for note in directory().glob("*"):
        with suppress(OSError):
            if note.stat().st_mtime < time.time() - _KEPT_SECONDS:
                note.unlink()


def _path(status: os.stat_result) -> str:
    return f"{directory()}/{status.st_dev}-{status.st_ino}"


@contextmanager
def _locked(status: os.stat_result, flags: int = 0) -> Iterator[int]:
    slot = os.open(_path(status), os.O_RDWR | flags, 0o600)
    try:
        fcntl.flock(slot, fcntl.LOCK_EX)
        try:
            yield slot
        finally:
            fcntl.flock(slot, fcntl.LOCK_UN)  # A child that is starting may share the descriptor.
    finally:
        os.close(slot)


def _read(slot: int) -> _Note | None:
    crc, _, text = os.pread(slot, _NOTE_BYTES, 0).rstrip().partition(b" ")
    if not text or crc != b"%d" % zlib.crc32(text):
        return None
    size, mtime, ctime, since, checksum = text.decode().split()
    return _Note(int(size), int(mtime), int(ctime), int(since), checksum)


def _write(slot: int, note: _Note) -> None:
    """In place, so that it needs no room on a full disk."""
    text = " ".join(map(str, note)).encode()
    os.pwrite(slot, (b"%d %b" % (zlib.crc32(text), text)).ljust(_NOTE_BYTES), 0)
