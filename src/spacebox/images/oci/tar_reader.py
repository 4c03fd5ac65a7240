"""Reads a hostile tar as a stream.

Python's `tarfile` won't do: it reads extended headers and sparse maps of any size into memory,
keeps every member, and takes a damaged header for the end of the archive.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from spacebox.images.oci import entries
from spacebox.images.oci.budget import ImageBudget
from spacebox.images.oci.entries import Inode
from spacebox.images.oci.streams import CHUNK, FileSlice, Stream
from spacebox.model.errors import InvalidRequestError

BLOCK = 512
# Name, mode, uid, gid, size, mtime, checksum, type, link, magic, major, minor and prefix.
HEADER = struct.Struct("100s8s8s8s12s12s8sc100s8s64x8s8s155s12x")
USTAR = b"ustar\x0000"
XATTR = b"SCHILY.xattr."

_END = bytes(BLOCK)
_PAX, _GLOBAL_PAX, _OLD_SPARSE = b"x", b"g", b"S"
_LONG_NAMES = {b"L": b"path", b"K": b"linkpath"}
_FILES = (entries.FILE, b"\0", b"7", _OLD_SPARSE)
_DEVICES = (entries.CHARACTER, entries.BLOCK)
_OTHERS = (entries.HARD_LINK, entries.SYMLINK, entries.DIRECTORY, entries.FIFO, *_DEVICES)
_MAX_EXTENSION_BYTES = 1024 * 1024
_MAX_PADDING_BYTES = 16 * 1024 * 1024

_Records = list[tuple[bytes, bytes]]


@dataclass(slots=True)
class Member:
    path: bytes
    inode: Inode
    # The offset and size of each piece that the tar holds. Only a sparse file has several.
    pieces: list[tuple[int, int]]


class TarReader:
    def __init__(self, source: Stream, budget: ImageBudget) -> None:
        self._source, self._budget = source, budget
        self._unread = self._extension_bytes = 0

    def __iter__(self) -> Iterator[Member]:
        try:
            while member := self._next():
                padding = -self._unread % BLOCK
                yield member
                self._skip()
                self._source.read(padding)  # Some tools omit the last member's padding.
        except ValueError:
            raise InvalidRequestError("a tar header is malformed") from None
        # A digest covers what follows the last entry too.
        for _ in range(_MAX_PADDING_BYTES // CHUNK):
            if not self._source.read(CHUNK):
                return
        raise InvalidRequestError("the tar goes on long after its last entry")

    def content(self, size: int) -> Iterator[bytes]:
        """Yield the next `size` bytes of the current member."""
        while size:
            data = self._exactly(min(size, CHUNK))
            size -= len(data)
            self._unread -= len(data)
            yield data

    def _skip(self) -> None:
        source = self._source
        if isinstance(source, FileSlice) and self._unread <= source.size - source.position:
            source.position += self._unread
            self._unread = 0
        elif isinstance(source, FileSlice):
            raise _cut_short()
        for _ in self.content(self._unread):
            pass

    def _exactly(self, size: int) -> bytes:
        if len(data := self._source.read(size)) < size:
            raise _cut_short()
        return data

    def _extension(self, size: int) -> bytes:
        size += -size % BLOCK
        self._extension_bytes += size + BLOCK
        if self._extension_bytes > _MAX_EXTENSION_BYTES:
            raise InvalidRequestError("an entry has over 1 MiB of extended headers")
        if self._extension_bytes > 4 * BLOCK:  # The entry's own charge covers the first few.
            self._budget.spend_bytes(size)
        return self._exactly(size)

    def _next(self) -> Member | None:
        records: _Records = []
        self._extension_bytes = 0
        while (block := self._source.read(BLOCK)) and block != _END:
            _check_header(block)
            kind = block[156:157]
            if kind not in (_PAX, _GLOBAL_PAX, *_LONG_NAMES):
                return self._member(block, records)
            size = _size(_number(block[124:136]))
            data = self._extension(size)[:size]
            if kind == _PAX:
                records += _records(data)
            elif kind != _GLOBAL_PAX:  # Docker ignores global headers too.
                records.append((_LONG_NAMES[kind], _text(data)))
        if records:
            raise _cut_short()
        return None

    def _member(self, block: bytes, records: _Records) -> Member:
        name, mode, uid, gid, size, mtime, _, kind, link, magic, *rest = HEADER.unpack(block)
        major, minor, prefix = rest
        pax = dict(records)

        def number(key: bytes, field: bytes) -> int:
            return int(pax[key].partition(b".")[0]) if pax.get(key) else _number(field)

        name = b"%s/%s" % (_text(prefix), name) if magic == USTAR and prefix[0] else name
        path = pax.get(b"GNU.sparse.name") or pax.get(b"path") or _text(name)
        if kind == b"\0" and path.endswith(b"/"):
            kind = entries.DIRECTORY
        if kind not in _FILES and kind not in _OTHERS:
            raise entries.invalid_entry(path, f"is of the unknown type {kind.decode('latin-1')!r}")
        inode = Inode(
            kind=entries.FILE if kind in _FILES else kind,
            mode=_number(mode) & 0o7777,
            uid=number(b"uid", uid),
            gid=number(b"gid", gid),
            mtime=number(b"mtime", mtime),
            xattrs=tuple((k[len(XATTR) :], v) for k, v in pax.items() if k.startswith(XATTR)),
        )
        if kind in (entries.HARD_LINK, entries.SYMLINK):
            inode.link = pax.get(b"linkpath") or _text(link)
        elif kind in _DEVICES:
            inode.device = _number(major), _number(minor)
        self._budget.spend_entry(len(path) + len(inode.link) + entries.xattr_bytes(inode))
        if kind not in _FILES:
            return Member(path, inode, [])

        self._unread = stored = _size(number(b"size", size))
        sparse_size = pax.get(b"GNU.sparse.realsize") or pax.get(b"GNU.sparse.size")
        inode.size = _size(
            _number(block[483:495]) if kind == _OLD_SPARSE else int(sparse_size or stored)
        )
        self._budget.spend_bytes(max(inode.size, stored))
        if kind == _OLD_SPARSE:
            return Member(path, inode, self._pieces(self._old_map(block), inode.size))
        if sparse_size:
            return Member(path, inode, self._pieces(self._pax_map(records), inode.size))
        return Member(path, inode, [(0, stored)])

    def _old_map(self, header: bytes) -> list[int]:
        table, more = header[386:482], header[482]
        while more:
            block = self._extension(BLOCK)
            table, more = table + block[:504], block[504]
        return [_number(table[at : at + 12]) for at in range(0, len(table), 12) if table[at]]

    def _pax_map(self, records: _Records) -> list[int]:
        pax = dict(records)
        if listed := pax.get(b"GNU.sparse.map"):
            return list(map(int, listed.split(b",")))
        if pax.get(b"GNU.sparse.major") != b"1":
            return [int(v) for k, v in records if k.endswith((b"sparse.offset", b".numbytes"))]
        numbers: list[int] = []
        partial = b""
        while not numbers or len(numbers) <= 2 * numbers[0]:
            *lines, partial = (partial + self._extension(BLOCK)).split(b"\n")
            numbers += map(int, lines)
            self._unread -= BLOCK
        return numbers[1:]

    def _pieces(self, numbers: list[int], size: int) -> list[tuple[int, int]]:
        pieces, end = list(zip(numbers[::2], numbers[1::2], strict=True)), 0
        for offset, length in pieces:
            if not end <= offset <= offset + length <= size:
                raise ValueError
            end = offset + length
        if sum(numbers[1::2]) != self._unread:
            raise ValueError
        return pieces


def _cut_short() -> InvalidRequestError:
    return InvalidRequestError("the tar is cut short")


def _check_header(block: bytes) -> None:
    field = block[148:156]
    expected = b"%o" % (sum(block) - sum(field) + 8 * ord(" "))
    if len(block) < BLOCK or field.strip(b" \0").lstrip(b"0") != expected:
        raise InvalidRequestError("it is not a tar, or is damaged or cut short")


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] & 0x80:  # GNU's base 256.
        return int.from_bytes(field, signed=True) if field[0] == 0xFF else int.from_bytes(field[1:])
    return int(field.strip(b" \0") or b"0", 8)


def _size(number: int) -> int:
    if number < 0:
        raise ValueError
    return number


def _records(data: bytes) -> _Records:
    """Parse PAX records. Each is "LENGTH KEY=VALUE" and a newline."""
    records, start = [], 0
    while start < len(data):
        space = data.index(b" ", start, start + 20)
        end = start + int(data[start:space])
        if end <= space or data[end - 1 : end] != b"\n":
            raise ValueError
        key, value = data[space + 1 : end - 1].split(b"=", 1)
        records.append((key, value))
        start = end
    return records


class Spool:
    """An unnamed file that holds every entry's content until it is known which ones survive."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._end = 0

    def store(self, reader: TarReader, member: Member) -> None:
        member.inode.offset = self._end
        for offset, size in member.pieces:
            position = self._end + offset
            for data in reader.content(size):
                while data:
                    written = os.pwrite(self.fd, data, position)
                    position, data = position + written, data[written:]
        self._end += member.inode.size
        if member.pieces != [(0, member.inode.size)]:  # It may end in a hole.
            os.ftruncate(self.fd, self._end)
