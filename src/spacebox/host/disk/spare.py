"""A preallocated file that is shrunk to make space for small writes when the disk is full.

A delete has to be recorded before it frees anything, and a server has to write to start.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from spacebox.host.disk import space
from spacebox.model.sandbox.spec import MIB
from spacebox.util.context import MAY_USE_ALL_SPARE_SPACE

T = TypeVar("T")

FILE = "spare"
BYTES = 16 * MIB
_STEP = 256 * 1024
_REFILL_SECONDS = 2

_lock = threading.RLock()
_file: Path | None = None


def allocate_in(home: Path) -> None:
    """Allocate the spare file. Only the home's owner calls this, and the file outlives it."""
    global _file
    _file = home / FILE
    _refill()
    if space.free(home) < BYTES // 4:  # Other programs also write as a server starts.
        _release(BYTES // 4)


async def keep_refilled() -> None:
    while True:
        await asyncio.sleep(_REFILL_SECONDS)
        if _file and _size(_file) < BYTES:
            await asyncio.to_thread(_refill)


def _refill() -> None:
    """Grow the file back to its full size, or as far as the disk allows."""
    if _file is None:
        return
    with _lock, suppress(OSError), open(os.open(_file, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as f:
        for offset in range(_size(_file), BYTES, _STEP):
            os.posix_fallocate(f.fileno(), offset, min(_STEP, BYTES - offset))


def retry_when_full(
    write: Callable[[], T], is_full: Callable[[Exception], bool] = space.is_full_error
) -> T:
    """Call `write`. Each time it finds the disk full, release more spare space and retry."""
    released = 0
    while True:
        try:
            return write()
        except Exception as error:
            # Release little at first: whatever filled the disk may take it.
            if not (is_full(error) and (more := _release(max(released, _STEP)))):
                raise
            released += more


def _release(wanted: int) -> int:
    if _file is None:
        return 0
    with _lock, suppress(OSError):
        size, kept = _size(_file), 0 if MAY_USE_ALL_SPARE_SPACE.get() else BYTES // 2
        if (amount := min(wanted, size - kept)) > 0:
            with _file.open("r+b") as file:
                file.truncate(size - amount)
                os.fsync(file.fileno())  # A journalling filesystem frees blocks at its commit.
            return amount
    return 0


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
