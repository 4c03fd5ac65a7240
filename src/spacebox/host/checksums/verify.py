"""Compares the files in a folder with the checksums that were recorded for them."""

import asyncio
import errno
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

from spacebox.host.checksums import hashing

MISMATCH = "does not match its checksum"
MISSING = "is missing"
# Other errors, such as too many open files, say nothing about the file.
_UNREADABLE = (errno.EIO, errno.EBADMSG, errno.EUCLEAN, errno.EISDIR)

# Both are keyed by file name. A fault is worded to follow that name in a sentence.
Checksums = dict[str, str]
Faults = dict[str, str]


def faults(folder: Path, expected: Mapping[str, str], *, reread: bool = False) -> Faults:
    """Find the files that don't match their checksums. Blocks."""
    return compare(start(folder, expected, reread=reread), expected)


async def find_faults(folder: Path, expected: Mapping[str, str], *, reread: bool = False) -> Faults:
    """Like `faults`, but async. For unchanged files it only calls `stat`, and uses no thread."""
    futures = start(folder, expected, reread=reread)
    if pending := [asyncio.wrap_future(each) for each in futures.values() if not each.done()]:
        await asyncio.shield(asyncio.gather(*pending, return_exceptions=True))
    return compare(futures, expected)


def start(folder: Path, expected: Mapping[str, str], *, reread: bool) -> dict[str, Future[str]]:
    return {
        name: hashing.start(folder / name, sparse=hashing.is_sparse(checksum), reread=reread)
        for name, checksum in expected.items()
    }


def compare(futures: Mapping[str, Future[str]], expected: Mapping[str, str]) -> Faults:
    found = {}
    for name, future in futures.items():
        try:
            if future.result() != expected[name]:
                found[name] = MISMATCH
        except OSError as error:
            found[name] = as_fault(error)
    return found


def as_fault(error: OSError) -> str:
    """Describe an error as a fault of the file, or re-raise it if it has another cause."""
    if isinstance(error, FileNotFoundError):
        return MISSING
    if error.errno in _UNREADABLE:
        return f"can't be read: {error.strerror}"
    raise error


def describe(found: Faults) -> str:
    return " and ".join(f"its file `{name}` {fault}" for name, fault in found.items())
