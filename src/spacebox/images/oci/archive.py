"""Looks up the files of an image archive by name. Links can only lead to other members."""

import posixpath

from spacebox.images.oci import entries, streams
from spacebox.images.oci.budget import ImageBudget
from spacebox.images.oci.streams import FileSlice
from spacebox.images.oci.tar_reader import Spool, TarReader
from spacebox.model.errors import InvalidRequestError

_MAX_LINKS_FOLLOWED = 8


class Archive:
    def __init__(self, file: FileSlice, spool: Spool, budget: ImageBudget) -> None:
        self._files: dict[bytes, tuple[int, int, int]] = {}
        # `docker save` links a layer that occurs twice.
        self._links: dict[bytes, bytes] = {}
        compression = file.compression
        reader = TarReader(streams.decompressed(file, compression), budget)
        for member in reader:
            name, inode = _normalize(member.path), member.inode
            if inode.kind == entries.FILE:
                if compression or member.pieces != [(0, inode.size)]:
                    spool.store(reader, member)
                    self._files[name] = spool.fd, inode.offset, inode.size
                else:
                    self._files[name] = file.fd, file.position, inode.size
            elif inode.kind == entries.SYMLINK:
                self._links[name] = _normalize(posixpath.join(posixpath.dirname(name), inode.link))
            elif inode.kind == entries.HARD_LINK:
                self._links[name] = _normalize(inode.link)

    def has(self, name: str) -> bool:
        return self._resolve(name) in self._files

    def open(self, name: str) -> FileSlice:
        if not self.has(name):
            raise InvalidRequestError(f"the archive has no file {name[:200]!r}")
        return FileSlice(*self._files[self._resolve(name)])

    def _resolve(self, name: str) -> bytes:
        found = _normalize(name.encode(errors="replace"))
        for _ in range(_MAX_LINKS_FOLLOWED):
            found = self._links.get(found, found)
        return found


def _normalize(path: bytes) -> bytes:
    return posixpath.normpath(b"/" + path.lstrip(b"/"))
