"""Reads and writes small files with bare system calls, which are cheapest in an emulated guest."""

import os

Stamp = tuple[int, int, int] | None


def read(path: str, max_bytes: int = 2**30) -> bytes:
    """Return the content, or b"" on any error. Never blocks, even if the path is a FIFO."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(fd, min(max_bytes, os.fstat(fd).st_size))
        finally:
            os.close(fd)
    except OSError:
        return b""


def overwrite(path: str, data: bytes, offset: int = 0, *, truncate: bool = True) -> None:
    """Write in place, which reuses the blocks that the base snapshot has already allocated."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o644)
    try:
        os.pwrite(fd, data, offset)
        if truncate and os.fstat(fd).st_size > offset + len(data):
            os.ftruncate(fd, offset + len(data))
    finally:
        os.close(fd)


def stamp(path: str) -> Stamp:
    """Return a value that changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
