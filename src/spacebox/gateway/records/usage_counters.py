"""Counts how often each credential was sent to each host, in one run of one VM.

The node reads the file. A count is written before its request is sent, so a crash loses none.
"""

import os
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_TOTAL = struct.Struct("<36s256sQdd")
# Readers take no lock, so they need a checksum to detect a partial write.
_CHECKSUM = struct.Struct("<I")
_SLOT = _TOTAL.size + _CHECKSUM.size


class Total(NamedTuple):
    credential_id: str
    host: str
    requests: int
    first_at: float
    last_at: float


class UsageCounters:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._totals: dict[tuple[str, str], tuple[int, int, float]] = {}

    def count(self, uses: Iterable[tuple[str, str]]) -> None:
        """Count each (credential id, host). If this raises OSError, don't send the request."""
        for credential_id, host in uses:
            now = time.time()
            unseen = len(self._totals), 0, now
            slot, requests, first_at = self._totals.get((credential_id, host), unseen)
            data = _TOTAL.pack(credential_id.encode(), host.encode(), requests + 1, first_at, now)
            os.pwrite(self._fd, data + _CHECKSUM.pack(zlib.crc32(data)), slot * _SLOT)
            self._totals[credential_id, host] = slot, requests + 1, first_at


def read(content: bytes) -> Iterator[Total]:
    for start in range(0, len(content) - _SLOT + 1, _SLOT):
        data = content[start : start + _TOTAL.size]
        if (zlib.crc32(data),) == _CHECKSUM.unpack_from(content, start + _TOTAL.size):
            credential_id, host, *numbers = _TOTAL.unpack(data)
            yield Total(_text(credential_id), _text(host), *numbers)


def _text(padded: bytes) -> str:
    return padded.partition(b"\0")[0].decode("ascii", "replace")
