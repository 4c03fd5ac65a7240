"""Finds, stores and restores the pages of a guest's memory that differ from its base.

They are stored as runs, each an offset, a length and the bytes, so a copy need not keep holes.
"""

import os
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from spacebox.host.disk import space
from spacebox.model.sandbox.spec import MIB

PAGE = os.sysconf("SC_PAGE_SIZE")

_RUN = struct.Struct("<QI")
_PRESENT, _SWAPPED, _OF_A_FILE = 0x80, 0x40, 0x20
# By the top byte of a page's entry in pagemap: whether the process has its own copy.
_IS_PRIVATE = bytes(bool(b & _SWAPPED or (b & _PRESENT and not b & _OF_A_FILE)) for b in range(256))
_SCANNED_AT_ONCE = 256 * MIB

Range = tuple[int, int]


@dataclass(frozen=True)
class DirtyMemory:
    """Where a paused guest's memory can be read, and the ranges of it that may have changed."""

    path: Path
    origin: int
    ranges: Iterable[Range]


def private_ranges(pid: int, origin: int, size: int) -> Iterator[Range]:
    """Yield the ranges of a private mapping that were written to, including swapped-out ones."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for start in range(0, size, _SCANNED_AT_ONCE):
            wanted = min(_SCANNED_AT_ONCE, size - start) // PAGE * 8
            entries = os.pread(pagemap.fileno(), wanted, (origin + start) // PAGE * 8)
            if len(entries) < wanted:
                raise ProcessLookupError(0, "the VMM has ended")
            for run in re.finditer(b"\1+", entries[7::8].translate(_IS_PRIVATE)):
                yield start + run.start() * PAGE, start + run.end() * PAGE


def pack(changes: DirtyMemory, base: Path, target: Path) -> None:
    """Store the changed pages. Raises CapacityError, with nothing written, if they don't fit."""
    changes = replace(changes, ranges=list(changes.ranges))
    size = sum(end - start for start, end in changes.ranges) // PAGE * (PAGE + _RUN.size)
    if size > space.available(target):  # Many dirty pages may be unchanged, so count exactly.
        size = sum(map(len, _runs(changes, base)))
    with space.reserved(target, size, "the sandbox's memory"), target.open("xb") as out:
        out.writelines(_runs(changes, base))


def _runs(changes: DirtyMemory, base: Path) -> Iterator[bytes]:
    with changes.path.open("rb", 0) as now, base.open("rb", 0) as then:
        for start, end in changes.ranges:
            for offset in range(start, end, MIB):
                size = min(MIB, end - offset)
                new = os.pread(now.fileno(), size, changes.origin + offset)
                if len(new) < size:
                    raise ProcessLookupError(0, "the VMM has ended")
                old = os.pread(then.fileno(), size, offset)
                pages = range(0, size, PAGE)
                differs = bytes(new[at : at + PAGE] != old[at : at + PAGE] for at in pages)
                for run in re.finditer(b"\1+", differs):
                    data = new[run.start() * PAGE : run.end() * PAGE]
                    yield _RUN.pack(offset + run.start() * PAGE, len(data)) + data


def merge(source: Path, target: Path) -> None:
    """Unpack into a file. Raises CapacityError if it does not fit on the disk."""
    with space.reserved(target, source.stat().st_size, "a copy of the sandbox's memory"):
        unpack(source, target)


def unpack(source: Path, target: Path, origin: int = 0) -> None:
    """Write stored pages into a file, or a process's memory, that has the base at `origin`."""
    with source.open("rb") as runs, target.open("r+b", 0) as memory:
        while header := runs.read(_RUN.size):
            offset, size = _RUN.unpack(header)
            if os.pwrite(memory.fileno(), runs.read(size), origin + offset) < size:
                raise OSError(0, "the guest's memory could not be written whole")
