"""Atomic, sparse and locked files."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spacebox.host.checksums import checksum_cache
from spacebox.host.disk import space, spare

_FICLONE = 0x4004_9409


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write_atomic(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replace `path` atomically with a file that only its owner can read.

    The result always survives a killed process. With `durable`, it survives a power cut too.
    """
    spare.retry_when_full(lambda: _write_atomic(path, data, durable))


def _write_atomic(path: Path, data: bytes, durable: bool) -> None:
    fd, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(fd, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(fd)
        os.replace(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
    if durable:
        sync(path.parent)


def create_sparse(path: Path, size: int) -> None:
    with path.open("xb") as file:
        file.truncate(size)


def extents(fd: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each part of a file that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


def copy_extents(source: Path, target_fd: int) -> None:
    """Copy the allocated parts of a file, so that the cost does not depend on its size."""
    with source.open("rb") as file:
        fd = file.fileno()
        os.ftruncate(target_fd, os.fstat(fd).st_size)
        for start, end in extents(fd):
            os.lseek(target_fd, start, os.SEEK_SET)
            while start < end:
                start += os.sendfile(target_fd, fd, start, end - start)


def keeps_exact_holes(directory: Path, page: int) -> bool:
    """Whether this filesystem reports a written page of zeros as data, and the rest as holes."""
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        file.truncate(64 * page)
        os.pwrite(file.fileno(), bytes(page), page)
        os.fsync(file.fileno())
        return list(extents(file.fileno())) == [(page, 2 * page)]


def copy_sparse(source: Path, target: Path) -> None:
    """Copy a file with its holes, or raise CapacityError. A failed copy is removed."""
    with target.open("xb") as file:
        try:
            if not _reflink(source, file.fileno()):
                size, purpose = space.allocated(source), f"a copy of the file `{source.name}`"
                with space.reserved(target, size, purpose):
                    copy_extents(source, file.fileno())
        except BaseException:
            target.unlink(missing_ok=True)
            raise


def _reflink(source: Path, target_fd: int) -> bool:
    """Try to clone the file with a reflink, which copies no data."""
    with source.open("rb") as file, suppress(OSError):
        fcntl.ioctl(target_fd, _FICLONE, file.fileno())
        return True
    return False


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link an immutable file, or copy it where that is not possible."""
    try:
        with checksum_cache.metadata_change(source):
            os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK):
            raise
        copy_sparse(source, target)
        shutil.copymode(source, target)


def unlink(path: Path) -> None:
    """Unlink `path` if it exists. The file's other links keep their cached checksum."""
    with checksum_cache.metadata_change(path):
        path.unlink(missing_ok=True)


def rename(source: Path, target: Path) -> None:
    """Rename a file, keeping its cached checksum."""
    with checksum_cache.metadata_change(source):
        source.replace(target)


def remove_tree(path: Path) -> None:
    with suppress(OSError):  # rmtree will run into the same error, and raise it.
        if not path.is_symlink():
            for parent, _, names in os.walk(path):
                for name in names:
                    unlink(Path(parent, name))
    with suppress(FileNotFoundError):
        shutil.rmtree(path)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock that the kernel frees if we die. Without `wait`, may raise BlockingIOError."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def sealed_memory(source: Path) -> int:
    """Copy `source` into a sealed memfd, which nobody can change, and return its descriptor."""
    fd = os.memfd_create(source.name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        copy_extents(source, fd)
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    except BaseException:
        os.close(fd)
        raise
    return fd
