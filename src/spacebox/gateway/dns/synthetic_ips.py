"""Assigns synthetic IPs to the names that one sandbox looks up.

Clients keep an address past its TTL, so an address is never reused for another name. At the limit,
the least recently used name is dropped, and connections to its address are denied.

Each assignment is written to a file before the guest learns of it, so it survives restarts. The
file consists of fixed-size slots, which are reused. The first release wrote lines of an address
and a name instead. Those stay in front of the slots, and their names are never dropped.
"""

import os
import struct
import zlib
from collections import OrderedDict
from ipaddress import IPv4Address, IPv4Network
from typing import Any, NamedTuple

# A zero byte (no old-format line has one), the address's sequence number, the address, the name.
_SLOT = struct.Struct("<xI4s255p")
_SLOT_BYTES = _SLOT.size + 4  # And a CRC.
# Used once the operator's range runs out. No host on the internet has these addresses.
_SPARE_RANGES = (IPv4Network("248.0.0.0/6"), IPv4Network("244.0.0.0/6"))


class _Entry(NamedTuple):
    address: str
    offset: int


class SyntheticIps:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        content = os.pread(fd, os.fstat(fd).st_size, 0)
        lines = content[: content.partition(b"\0")[0].rfind(b"\n") + 1]
        rows = (line.partition(" ") for line in lines.decode(errors="replace").splitlines())
        self._names = {address: name for address, _, name in rows if name}
        self._permanent = {name: address for address, name in self._names.items()}
        self._assigned = len(self._names)
        # The least recently used comes first.
        self._recent: OrderedDict[str, _Entry] = OrderedDict()
        self._end = len(lines)
        slots: list[tuple[Any, ...]] = []
        for offset in range(len(lines), len(content) - _SLOT_BYTES + 1, _SLOT_BYTES):
            fields = content[offset : offset + _SLOT.size]
            if content[offset : offset + _SLOT_BYTES] == _with_crc(fields):
                slots.append((*_SLOT.unpack(fields), offset))
                self._end = offset + _SLOT_BYTES
        for number, packed, name, offset in sorted(slots):
            self._remember(name.decode(errors="replace"), str(IPv4Address(packed)), offset)
            self._assigned = max(self._assigned, number)

    def has_capacity_for(self, name: str, limit: int) -> bool:
        """Whether the name already has an address, or fewer than `limit` names do."""
        return name in self._permanent or name in self._recent or len(self._names) < limit

    def name_at(self, address: str) -> str | None:
        if (name := self._names.get(address)) and name in self._recent:
            self._recent.move_to_end(name)
        return name

    def was_assigned(self, address: IPv4Address, pool: IPv4Network) -> bool:
        before = 0
        for each in _ranges(pool):
            if address in each:
                return 0 < before + int(address) - int(each.network_address) <= self._assigned
            before += each.num_addresses
        return False

    def address_for(self, name: str, pool: IPv4Network, limit: int) -> str | None:
        """Return the name's address, keeping at most `limit` names. None if addresses ran out."""
        if name in self._permanent:
            return self._permanent[name]
        if name in self._recent:
            self._recent.move_to_end(name)
            return self._recent[name].address
        number = self._assigned + 1
        while (address := _nth_address(number, pool)) and str(address) in self._names:
            number += 1  # The operator has changed the range.
        if address is None:
            return None
        oldest = next(iter(self._recent)) if len(self._recent) >= limit else None
        offset = self._end if oldest is None else self._recent[oldest].offset
        slot = _with_crc(_SLOT.pack(number, address.packed, name.encode()))
        if os.pwrite(self._fd, slot, offset) < len(slot):
            raise OSError("the disk is full")
        if oldest is not None:
            del self._names[self._recent.pop(oldest).address]
        self._assigned, self._end = number, max(self._end, offset + len(slot))
        self._remember(name, str(address), offset)
        return str(address)

    def _remember(self, name: str, address: str, offset: int) -> None:
        self._names[address], self._recent[name] = name, _Entry(address, offset)


def _with_crc(fields: bytes) -> bytes:
    return fields + zlib.crc32(fields).to_bytes(4)


def _ranges(pool: IPv4Network) -> list[IPv4Network]:
    return [pool, *(each for each in _SPARE_RANGES if not each.overlaps(pool))]


def _nth_address(number: int, pool: IPv4Network) -> IPv4Address | None:
    for each in _ranges(pool):
        if number < each.num_addresses:
            return each[number]
        number -= each.num_addresses
    return None
