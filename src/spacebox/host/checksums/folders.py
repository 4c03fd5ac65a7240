"""Immutable folders that list the checksums of their files in checksums.json."""

import asyncio
import json
import re
from contextlib import suppress
from pathlib import Path

from spacebox.host import files
from spacebox.host.checksums import first_release, hashing, verify
from spacebox.host.checksums.verify import Checksums, Faults

FILE = "checksums.json"

_SPARSE = ("memory", "disk")
_NAME = re.compile(r"\w[\w.-]*")


class DamagedError(Exception):
    def __init__(self, faults: Faults) -> None:
        super().__init__(verify.describe(faults))
        self.faults = faults


def record(folder: Path) -> None:
    """Compute and write the folder's checksums. Blocks."""
    _write(folder, _compute(folder))


def recorded(folder: Path) -> Checksums | None:
    """Read the recorded checksums, if any. Raises DamagedError if their file is damaged."""
    try:
        found = json.loads((folder / FILE).read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise DamagedError({FILE: verify.as_fault(error)}) from None
    except ValueError:
        found = None
    if not isinstance(found, dict) or not all(
        _NAME.fullmatch(name) and isinstance(value, str) for name, value in found.items()
    ):
        raise DamagedError({FILE: "is not valid"})
    return found


def expected(folder: Path) -> Checksums:
    """Return the recorded checksums. If there are none, check and record the folder. Blocks."""
    if (checksums := recorded(folder)) is None:
        checksums = inspect_unrecorded(folder)
        with suppress(OSError):  # The disk may be full, or the cache read-only.
            _write(folder, checksums)
    return checksums


def inspect_unrecorded(folder: Path, *, reread: bool = False) -> Checksums:
    """Compute a first-release folder's checksums, or raise DamagedError. Blocks."""
    try:
        checksums = _compute(folder, reread=reread)
        found = first_release.faults(folder, checksums)
    except OSError as error:
        found = {Path(error.filename or folder).name: verify.as_fault(error)}
    if found:
        raise DamagedError(found)
    return checksums


def faults(folder: Path, *, reread: bool = False) -> Faults:
    """Find the folder's damaged files. Blocks."""
    try:
        return verify.faults(folder, expected(folder), reread=reread)
    except DamagedError as error:
        return error.faults


async def verified(folder: Path, *, reread: bool = False) -> Checksums:
    """Verify the folder and return its checksums, or raise DamagedError."""
    if (checksums := recorded(folder)) is None:
        checksums = await asyncio.to_thread(expected, folder)
    if found := await verify.find_faults(folder, checksums, reread=reread):
        raise DamagedError(found)
    return checksums


async def is_intact(folder: Path, *, reread: bool = False) -> bool:
    try:
        await verified(folder, reread=reread)
    except DamagedError:
        return False
    return True


def _compute(folder: Path, *, reread: bool = False) -> Checksums:
    futures = {
        path.name: hashing.start(path, sparse=path.name in _SPARSE, reread=reread)
        for path in sorted(folder.iterdir())
        if _NAME.fullmatch(path.name) and path.name != FILE
    }
    return {name: future.result() for name, future in futures.items()}


def _write(folder: Path, checksums: Checksums) -> None:
    files.write_atomic(folder / FILE, json.dumps(checksums, indent=0).encode())
    (folder / FILE).chmod(0o444)
