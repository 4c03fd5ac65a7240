"""Tracks free disk space, minus what is reserved for writes in progress.

All threads of the process share this state, so no two writes count on the same free bytes.
"""

import asyncio
import errno
import math
import os
import shutil
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from spacebox.model.errors import CapacityError
from spacebox.model.sandbox.spec import MIB
from spacebox.util.tasks import background_task

# Always left for the database and state files, whatever min_free_disk_mib says.
_MIN_MARGIN = 8 * MIB
_MAX_CRITICAL_LEVEL = 512 * MIB
# A write of unknown size is checked this often, and needs this much space each time.
_CHECK_SECONDS, _AHEAD_BYTES = 0.05, 32 * MIB
_ADVICE = (
    "Delete sandboxes, snapshots, templates or datasets, or free space on the host, and try again"
)


@dataclass(frozen=True, eq=False)
class _Reservation:
    device: int
    file: Path
    final_size: int

    @property
    def unwritten(self) -> int:
        return max(self.final_size - allocated(self.file), 0)


_lock = threading.RLock()
_reservations: set[_Reservation] = set()
# Pairs of a device and the number of bytes that must stay free on it.
_margins: list[tuple[int, int]] = []


@contextmanager
def keeping_free(directories: Iterable[Path], size: int) -> Iterator[None]:
    """Keep `size` bytes out of reach of reservations, on the filesystem of each directory."""
    margins = [(_device(directory), max(size, _MIN_MARGIN)) for directory in directories]
    with _lock:
        _margins.extend(margins)
    try:
        yield
    finally:
        with _lock:
            for margin in margins:
                _margins.remove(margin)


@contextmanager
def reserved(file: Path, size: int, purpose: str) -> Iterator[None]:
    """Reserve space for `file` to grow by `size`, or raise a CapacityError that names `purpose`."""
    reservation = _Reservation(_device(file), file, allocated(file) + size)
    with _lock:
        check(file, size, purpose)
        _reservations.add(reservation)
    try:
        with _as_capacity_error(purpose):
            yield
    finally:
        with _lock:
            _reservations.remove(reservation)


@asynccontextmanager
async def watched(directory: Path, purpose: str) -> AsyncIterator[None]:
    """Guard writes of unknown size: cancel the body before they use up the free margin."""

    async def watch() -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            check(directory, _AHEAD_BYTES, purpose)

    check(directory, _AHEAD_BYTES, purpose)
    with _as_capacity_error(purpose):
        async with background_task(watch()):
            yield


def check(path: Path, size: int, purpose: str) -> None:
    """Raise CapacityError if `size` bytes could not be reserved now."""
    if (missing := size - available(path)) > 0:
        raise CapacityError(
            f"the host's disk has no room for {purpose}: it lacks at least "
            f"{math.ceil(missing / MIB)} MiB, since {_margin(path) // MIB} MiB must stay free "
            f"(min_free_disk_mib). {_ADVICE}",
            resource="disk",
        )


def check_usable(path: Path) -> None:
    """Raise CapacityError if the filesystem is read-only, out of inodes or low on space."""
    status = os.statvfs(_existing_directory(path))
    if status.f_flag & os.ST_RDONLY:
        problem = "is read-only. Repair its filesystem, and mount it again"
    elif status.f_files and not status.f_favail:
        problem = f"is out of inodes. {_ADVICE}"
    elif is_low(path):
        problem = (
            f"is nearly full: {max(free(path), 0) // MIB} MiB is free, and "
            f"{_margin(path) // MIB} MiB must stay free (min_free_disk_mib). {_ADVICE}"
        )
    else:
        return
    raise CapacityError(f"the host's disk {problem}", resource="disk")


def disk_full_error(purpose: str) -> CapacityError:
    message = f"the host's disk is nearly full, and has no room for {purpose}. {_ADVICE}"
    return CapacityError(message, resource="disk")


def free(path: Path) -> int:
    """Return the bytes that are neither used nor reserved."""
    device = _device(path)
    with _lock:
        unwritten = sum(each.unwritten for each in _reservations if each.device == device)
        return shutil.disk_usage(_existing_directory(path)).free - unwritten


def available(path: Path) -> int:
    """Return the bytes that could be reserved. The result is negative if the disk is low."""
    return free(path) - _margin(path)


def is_low(path: Path) -> bool:
    return available(path) < 0


def critical_level(margin: int) -> int:
    """Return the amount of free space below which any write may soon fail."""
    return min(margin // 4, _MAX_CRITICAL_LEVEL)


def is_critical(path: Path, *, times: int = 1) -> bool:
    return free(path) < times * critical_level(_margin(path))


def allocated(file: Path) -> int:
    """Return the disk space that the file occupies, or 0 if it doesn't exist."""
    try:
        return file.stat().st_blocks * 512
    except FileNotFoundError:
        return 0


def is_full_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def _as_capacity_error(purpose: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_full_error(error):  # Another program used up the space.
            raise disk_full_error(purpose) from error
        raise


def _margin(path: Path) -> int:
    device = _device(path)
    with _lock:
        return max((size for each, size in _margins if each == device), default=0)


def _existing_directory(path: Path) -> Path:
    return path if path.is_dir() else _existing_directory(path.parent)


def _device(path: Path) -> int:
    return _existing_directory(path).stat().st_dev
