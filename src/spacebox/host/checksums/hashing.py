"""A file's checksum. There are two kinds, and a file is always given the same one.

An image has its SHA-256, as `sha256:HEX`. Memory and disks are mostly holes, so theirs covers only
the blocks that are not zeros, with their offsets; it is bare hex.
"""

import hashlib
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from prometheus_client import Counter

from spacebox.host import files
from spacebox.host.checksums import checksum_cache

SHA256 = "sha256:"

_BLOCK = 64 * 1024
_ZEROS = bytes(_BLOCK)
# Files' times move in steps of up to this much.
_TICK_SECONDS = 0.01

_BYTES_READ = Counter("spacebox_checksum_read_bytes", "Read to make or verify files' checksums.")
# Threads of their own, so that a large dataset holds up no other work.
_readers = ThreadPoolExecutor(4, "checksum")
_under_way: dict[tuple[int, ...], Future[str]] = {}
_starting = threading.RLock()


def is_sparse(checksum: str) -> bool:
    return not checksum.startswith(SHA256)


def start(path: Path, *, sparse: bool, reread: bool = False) -> Future[str]:
    """Done at once if the file has not changed since it was last read, unless `reread`.

    All who ask while it is being read share that reading, so none may cancel it.
    """
    result: Future[str] = Future()
    try:
        status = path.stat()
    except OSError as error:
        result.set_exception(error)
        return result
    if not reread and (known := checksum_cache.lookup(status)) and is_sparse(known) == sparse:
        result.set_result(known)
        return result
    key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, sparse, reread)
    with _starting:
        if (reading := _under_way.get(key)) is None:
            try:  # Now, since this name may be gone before the others have had their answer.
                fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            except OSError as error:
                result.set_exception(error)
                return result
            reading = _under_way[key] = _readers.submit(_read_and_note, fd, key, sparse, reread)
        return reading


def checksum(path: Path, *, sparse: bool = False, reread: bool = False) -> str:
    """Blocks. For a file that should never change."""
    return start(path, sparse=sparse, reread=reread).result()


def read_sparse(path: Path) -> str:
    """Blocks, and remembers nothing. For a file that is read once, or that changes."""
    with path.open("rb", 0) as file:
        return _sparse(file.fileno())


def _read_and_note(fd: int, key: tuple[int, ...], sparse: bool, reread: bool) -> str:
    def read() -> str:
        # Or a write that came just after ours could leave the times as they are.
        time.sleep(min(max(os.fstat(fd).st_mtime + _TICK_SECONDS - time.time(), 0), _TICK_SECONDS))
        if reread:  # From the disk itself, as far as nothing has the file mapped.
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return _sparse(fd) if sparse else _whole(fd)

    try:
        found = checksum_cache.get_or_compute(fd, read, reread=reread)
        return (
            found
            if is_sparse(found) == sparse
            else checksum_cache.get_or_compute(fd, read, reread=True)
        )
    finally:
        os.close(fd)
        with _starting:
            del _under_way[key]


def _whole(fd: int) -> str:
    with open(fd, "rb", 0, closefd=False) as file:
        digest = hashlib.file_digest(file, "sha256")
        _BYTES_READ.inc(file.tell())
    return SHA256 + digest.hexdigest()


def _sparse(fd: int) -> str:
    """It is the same however a copy lays out its holes, and costs nothing for them."""
    digest, done = hashlib.sha256(b"%d" % os.fstat(fd).st_size), 0
    for start, end in files.extents(fd):
        for offset in range(max(start // _BLOCK * _BLOCK, done), end, _BLOCK):
            if not _ZEROS.startswith(block := os.pread(fd, _BLOCK, offset)):
                digest.update(offset.to_bytes(8))
                digest.update(block)
            done = offset + _BLOCK
        _BYTES_READ.inc(end - start)
    return digest.hexdigest()
