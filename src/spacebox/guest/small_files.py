"""Whole small files, by the fewest code paths: an emulated guest pays for each one that is new."""

import os

Stamp = tuple[int, int, int] | None


def read(path: str, most: int = 2**30) -> bytes:
    """Empty if it can't be read. It may be a pipe that nobody writes to."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(fd, min(most, os.fstat(fd).st_size))
        finally:
            os.close(fd)
    except OSError:
        return b""


def overwrite(path: str, data: bytes, offset: int = 0, *, end_there: bool = True) -> None:
    """In place: the base snapshot holds a file of this length, so no block is allocated."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        os.pwrite(fd, data, offset)
        if end_there and os.fstat(fd).st_size > offset + len(data):
            os.ftruncate(fd, offset + len(data))
    finally:
        os.close(fd)


def stamp(path: str) -> Stamp:
    """It changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
