"""Computes file checksums. There are two kinds, and a given file always gets the same kind.

An image gets its SHA-256, written `sha256:HEX`. Memory and disk files are mostly holes, so their
checksum covers only the non-zero blocks and their offsets, and is written as bare hex.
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
# The coarsest granularity of file timestamps.
_TICK_SECONDS = 0.01

_BYTES_READ = Counter("spacebox_checksum_read_bytes", "Read to make or verify files' checksums.")
# A dedicated pool, so that hashing a large dataset delays no other work.
_readers = ThreadPoolExecutor(4, "checksum")
_in_progress: dict[tuple[int, ...], Future[str]] = {}
_lock = threading.RLock()


def is_sparse(checksum: str) -> bool:
    return not checksum.startswith(SHA256)


def start(path: Path, *, sparse: bool, reread: bool = False) -> Future[str]:
    """Start hashing a file. A cached checksum is returned at once, unless `reread` is set.

    Concurrent callers share one future, so none of them may cancel it.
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
    with _lock:
        if (future := _in_progress.get(key)) is None:
            try:  # Open it now: this path may be removed while other callers still wait.
                fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            except OSError as error:
                result.set_exception(error)
                return result
            future = _in_progress[key] = _readers.submit(_hash_and_cache, fd, key, sparse, reread)
        return future


def checksum(path: Path, *, sparse: bool = False, reread: bool = False) -> str:
    """Return the checksum of an immutable file. Blocks."""
    return start(path, sparse=sparse, reread=reread).result()


def read_sparse(path: Path) -> str:
    """Return the sparse checksum without caching it, for a file that may change. Blocks."""
    with path.open("rb", 0) as file:
        return _sparse(file.fileno())


def _hash_and_cache(fd: int, key: tuple[int, ...], sparse: bool, reread: bool) -> str:
    def read() -> str:
        # Wait out the timestamp's tick, or a later write could leave the mtime unchanged.
        time.sleep(min(max(os.fstat(fd).st_mtime + _TICK_SECONDS - time.time(), 0), _TICK_SECONDS))
        if reread:  # Drop cached pages, so that all but mapped ones come from the disk.
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return _sparse(fd) if sparse else _whole(fd)

    try:
        found = checksum_cache.get_or_compute(fd, read, reread=reread)
        if is_sparse(found) != sparse:
            found = checksum_cache.get_or_compute(fd, read, reread=True)
        return found
    finally:
        os.close(fd)
        with _lock:
            del _in_progress[key]


def _whole(fd: int) -> str:
    with open(fd, "rb", 0, closefd=False) as file:
        digest = hashlib.file_digest(file, "sha256")
        _BYTES_READ.inc(file.tell())
    return SHA256 + digest.hexdigest()


def _sparse(fd: int) -> str:
    """Hash the non-zero blocks. Holes are skipped, and their layout doesn't affect the result."""
    digest, done = hashlib.sha256(b"%d" % os.fstat(fd).st_size), 0
    for start, end in files.extents(fd):
        for offset in range(max(start // _BLOCK * _BLOCK, done), end, _BLOCK):
            block = os.pread(fd, _BLOCK, offset)
            if not _ZEROS.startswith(block):
                digest.update(offset.to_bytes(8))
                digest.update(block)
            done = offset + _BLOCK
        _BYTES_READ.inc(end - start)
    return digest.hexdigest()
