"""One nameless file that holds the content of every entry, until it is known which survive."""

import os

from spacebox.images.oci.tar_reader import Member, TarReader


class Spool:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._end = 0

    def keep(self, reader: TarReader, member: Member) -> None:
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
