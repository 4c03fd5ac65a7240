"""Writes a tree as a simple, well-formed tar, so that mksquashfs never parses untrusted input."""

import os
from collections.abc import Iterable
from typing import BinaryIO

from spacebox.images.oci import entries
from spacebox.images.oci.entries import Inode
from spacebox.images.oci.streams import CHUNK
from spacebox.images.oci.tar_reader import BLOCK, HEADER, USTAR, XATTR
from spacebox.model.errors import InvalidRequestError

_MAX_IDS = 65535  # This is squashfs's limit, and includes root.
_SHORT_NAME, _SMALL_ID, _SMALL_SIZE = 99, 8**7 - 1, 8**11 - 1


def write(tree: Iterable[tuple[bytes, Inode]], spool: int, output: BinaryIO) -> None:
    first_names: dict[Inode, bytes] = {}
    ids = {0}
    for path, inode in tree:
        ids.update((inode.uid, inode.gid))
        if len(ids) > _MAX_IDS:
            raise InvalidRequestError(f"the image has over {_MAX_IDS} owners and groups")
        if inode.kind != entries.DIRECTORY:
            if inode in first_names:
                output.write(_headers(path, Inode(entries.HARD_LINK, link=first_names[inode])))
                continue
            first_names[inode] = path
        output.write(_headers(path, inode))
        for done in range(0, inode.size, CHUNK):
            output.write(os.pread(spool, min(CHUNK, inode.size - done), inode.offset + done))
        output.write(bytes(-inode.size % BLOCK))
    output.write(bytes(2 * BLOCK))


def _headers(path: bytes, inode: Inode) -> bytes:
    records = [(XATTR + name, value) for name, value in inode.xattrs]
    for key, text in ((b"path", path), (b"linkpath", inode.link)):
        if len(text) > _SHORT_NAME:
            records.append((key, text))
    for key, number, limit in (
        (b"uid", inode.uid, _SMALL_ID),
        (b"gid", inode.gid, _SMALL_ID),
        (b"size", inode.size, _SMALL_SIZE),
    ):
        if number > limit:
            records.append((key, b"%d" % number))
    if not records:
        return _header(path, inode)
    pax = b"".join(_record(b" %s=%s\n" % each) for each in records)
    padding = bytes(-len(pax) % BLOCK)
    return _header(b"pax", Inode(b"x", size=len(pax))) + pax + padding + _header(path, inode)


def _record(rest: bytes) -> bytes:
    """Prefix a PAX record with its length, which counts its own digits."""
    digits = len(str(len(rest) + len(str(len(rest)))))
    return b"%d%s" % (len(rest) + digits, rest)


def _header(path: bytes, inode: Inode) -> bytes:
    block = HEADER.pack(
        path[:_SHORT_NAME],
        *(b"%07o" % min(each, _SMALL_ID) for each in (inode.mode, inode.uid, inode.gid)),
        *(b"%011o" % min(each, _SMALL_SIZE) for each in (inode.size, inode.mtime)),
        b" " * 8,
        inode.kind,
        inode.link[:_SHORT_NAME],
        USTAR,
        *(b"%07o" % each for each in inode.device),
        b"",
    )
    return b"%s%06o\0 %s" % (block[:148], sum(block), block[156:])
