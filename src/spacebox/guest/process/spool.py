"""A command's output, kept in the guest so that it survives restarts and travels with snapshots.

Output is a numbered series of chunks, packed into segments. The newest segment is in memory, and
full ones go to disk. Past the cap the oldest is evicted, unless a live reader still needs it: then
the command waits, as it would on a full pipe. A reader that stops asking times out.
"""

import os
import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress

from .. import wire

# A reader whose name has this prefix never holds back eviction, and so never blocks a command.
PASSIVE_READER = "onlooker-"
SEGMENT_BYTES = 256 * 1024
# How many segments may wait in memory when the disk is full.
_MAX_UNSPILLED = 4


class Segment:
    __slots__ = ("count", "file", "first_seq", "packed", "payload")

    def __init__(self, first_seq: int) -> None:
        self.first_seq = first_seq
        self.count = 0
        self.payload = 0
        self.packed = bytearray()
        self.file: str | None = None

    @property
    def last_seq(self) -> int:
        return self.first_seq + self.count - 1

    @property
    def size(self) -> int:
        return self.payload + self.count * wire.CHUNK_OVERHEAD


class SpoolStore:
    """Keeps the segments of all spools on disk, within one shared budget."""

    def __init__(self, directory: int, budget: int, free_space: Callable[["Spool"], bool]) -> None:
        self._directory = directory
        self._free = budget
        self._free_space = free_space
        self._files = 0

    def spill(self, segment: Segment, owner: "Spool") -> bool:
        while segment.size > self._free:
            if not self._free_space(owner):
                return False
        self._files += 1
        name = f"output-{self._files}"
        with suppress(OSError):
            fd = os.open(name, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=self._directory)
            try:
                if os.write(fd, segment.packed) == segment.size:
                    self._free -= segment.size
                    segment.file, segment.packed = name, bytearray()
                    return True
            finally:
                os.close(fd)
                if segment.file is None:
                    os.unlink(name, dir_fd=self._directory)
        return False

    def load(self, segment: Segment, offset: int) -> bytes:
        if segment.file is None:
            return bytes(segment.packed[offset:])
        fd = os.open(segment.file, os.O_RDONLY, dir_fd=self._directory)
        try:
            return os.pread(fd, segment.size, offset)
        finally:
            os.close(fd)

    def release(self, segment: Segment) -> None:
        if segment.file is not None:
            self._free += segment.size
            os.unlink(segment.file, dir_fd=self._directory)


class Reader:
    """A reader has every chunk up to `cursor`, and was last sent those up to `sent_seq`."""

    __slots__ = ("cursor", "last_seen", "sent_bytes", "sent_seq")

    def __init__(self) -> None:
        self.cursor = self.sent_seq = self.sent_bytes = 0
        self.last_seen = time.monotonic()


class Spool:
    def __init__(self, store: SpoolStore, cap: int, reader_timeout: Callable[[], float]) -> None:
        self.last_seq = 0
        self._store = store
        self._cap = cap
        self._reader_timeout = reader_timeout
        self._segments: list[Segment] = []
        self._unspilled: list[Segment] = []
        self._open: Segment | None = None
        self._payload = 0
        # This placeholder keeps the start of the output until the first real reader arrives.
        self._readers = {"": Reader()}

    @property
    def memory(self) -> int:
        return sum(s.size for s in self._unspilled) + (self._open.size if self._open else 0)

    @property
    def on_disk(self) -> bool:
        return any(segment.file for segment in self._segments)

    def append(self, stream: int, data: bytes) -> None:
        self.last_seq += 1
        if self._open is None:
            self._open = Segment(self.last_seq)
            self._segments.append(self._open)
        self._open.packed += wire.pack_chunk(stream, data)
        self._open.count += 1
        self._open.payload += len(data)
        self._payload += len(data)
        if self._open.size >= SEGMENT_BYTES or self._open.count == wire.MAX_CHUNKS:
            self.seal()

    def seal(self) -> None:
        if self._open:
            self._unspilled.append(self._open)
            self._open = None

    def enforce_limits(self) -> bool:
        """Spill and evict segments as needed. Return False if the writer must wait."""
        while self._segments:
            while self._unspilled and self._store.spill(self._unspilled[0], self):
                del self._unspilled[0]
            over_cap = self._payload - self._segments[0].payload >= self._cap
            if not over_cap and len(self._unspilled) <= _MAX_UNSPILLED:
                break
            # Half the spool is kept behind a reader, so it can reread after a lost connection.
            middle = self._segments[len(self._segments) // 2].first_seq
            if any(reader.cursor + 1 < middle for reader in self._live_readers()):
                return False
            self._evict_oldest()
        return True

    def read(self, name: str, after: int) -> tuple[int, bytes]:
        """Return the first chunk's seq and packed chunks, which need not start at `after + 1`."""
        if name.startswith(PASSIVE_READER):
            reader = Reader()
        else:
            self._readers.pop("", None)
            reader = self._readers.get(name) or self._readers.setdefault(name, Reader())
        reader.cursor, reader.last_seen = after, time.monotonic()
        index = bisect_right(self._segments, after, key=lambda segment: segment.last_seq)
        if index == len(self._segments):
            return self.last_seq + 1, b""
        segment = self._segments[index]
        # A reader that follows closely gets only what is new in the segment.
        follows = segment.first_seq <= after == reader.sent_seq
        first, offset = (after + 1, reader.sent_bytes) if follows else (segment.first_seq, 0)
        reader.sent_seq, reader.sent_bytes = segment.last_seq, segment.size
        return first, self._store.load(segment, offset)

    def whole_output(self) -> bytes | None:
        """Return all the packed chunks, or None if they no longer fit in the first segment."""
        if self._open and self._open.first_seq == 1:
            return bytes(self._open.packed)
        return None if self.last_seq else b""

    def renew(self, name: str | None = None) -> None:
        """Restart the timeout of one reader, or of all readers if no name is given."""
        for each, reader in self._readers.items():
            if name in (None, each):
                reader.last_seen = time.monotonic()

    def has_readers(self) -> bool:
        return bool(self._live_readers())

    def clear(self) -> None:
        while self._segments:
            self._evict_oldest()

    def _live_readers(self) -> list[Reader]:
        oldest = time.monotonic() - self._reader_timeout()
        self._readers = {name: r for name, r in self._readers.items() if r.last_seen >= oldest}
        return list(self._readers.values())

    def _evict_oldest(self) -> None:
        segment = self._segments.pop(0)
        self._payload -= segment.payload
        if segment is self._open:
            self._open = None
        elif self._unspilled and self._unspilled[0] is segment:
            del self._unspilled[0]
        self._store.release(segment)
