"""A backup's file.

    "spacebox backup 2\\n" | contents | the index, as JSON | its length, its SHA-256 and a last word

A content is runs, each an offset, a length and bytes, up to an empty run. Zeros are left out. It is
not a tar, because Python's can't write sparse files, nor take back one that changed as it was read.
"""

import hashlib
import os
import re
import stat
import struct
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from spacebox.backup.index import DATABASE, Content, Index
from spacebox.host import files
from spacebox.model.errors import HostError

FORMAT = 2
MAGIC = b"spacebox backup "

_HEADER = re.compile(re.escape(MAGIC) + rb"([1-9][0-9]{0,8})\n")
_LAST_WORD = b"\nthe end of a spacebox backup\n"
_TRAILER = struct.Struct(f">Q32s{len(_LAST_WORD)}s")
_RUN = struct.Struct(">QI")
_BLOCK = 4096
_WINDOW = 256 * _BLOCK
_ZEROS = bytes(_BLOCK)

Identity = tuple[int, int, int, int]


def identity(status: os.stat_result) -> Identity:
    """Equal for two names of one file, until it is written to. A new link would change ctime."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class Writer:
    def __init__(self, file: BinaryIO, keep_free: int = 0) -> None:
        """`keep_free` is the bytes that must be left on its disk."""
        self._file = file
        self._keep_free = keep_free
        self._stored: dict[Identity, Content] = {}
        file.write(b"%s%d\n" % (MAGIC, FORMAT))

    @property
    def position(self) -> int:
        return self._file.tell()

    def store(self, path: Path) -> Content:
        """Each file once, however many names it has."""
        with path.open("rb", buffering=0) as source:
            status = os.fstat(source.fileno())
            if (key := identity(status)) not in self._stored:
                start, digest = self.position, hashlib.sha256()
                for offset, data in chain(_runs(source.fileno()), [(0, b"")]):
                    self._check_room(len(data))
                    for part in (_RUN.pack(offset, len(data)), data):
                        self._file.write(part)
                        digest.update(part)
                self._stored[key] = Content(
                    start=start,
                    length=self.position - start,
                    sha256=digest.hexdigest(),
                    size=status.st_size,
                    mode=status.st_mode & 0o777,
                )
        return self._stored[key]

    def rewind(self, position: int) -> None:
        """Take back all that was stored since."""
        self._file.seek(position)
        self._file.truncate()
        self._stored = {key: each for key, each in self._stored.items() if each.start < position}

    def finish(self, index: Index) -> None:
        text = index.model_dump_json().encode()
        self._file.write(text)
        self._file.write(_TRAILER.pack(len(text), hashlib.sha256(text).digest(), _LAST_WORD))
        self._file.flush()
        os.fsync(self._file.fileno())

    def _check_room(self, size: int) -> None:
        if self._keep_free:
            disk = os.fstatvfs(self._file.fileno())
            if disk.f_bavail * disk.f_frsize - size < self._keep_free:
                raise HostError(
                    "the backup would take the home's own disk below min_free_disk_mib, where "
                    "guests are paused; write it to another disk"
                )


class Reader:
    def __init__(self, file: BinaryIO, name: Path) -> None:
        """Refuses all but a backup whose index is sound. Contents are checked as they are read."""
        self._file = file
        self.name = name
        self.index = self._read_index()

    def runs(self, name: str) -> Iterator[tuple[int, bytes]]:
        """A file's offsets and bytes. They are known to be right only once all have been read."""
        content, digest = self.index.files[name], hashlib.sha256()
        self._file.seek(content.start)
        while len(head := self._file.read(_RUN.size)) == _RUN.size:
            digest.update(head)
            offset, length = _RUN.unpack(head)
            if not length and digest.hexdigest() == content.sha256:
                return
            if not 0 < length <= _WINDOW or offset + length > content.size:
                break
            digest.update(data := self._file.read(length))
            yield offset, data
        raise self._damaged(f"its copy of {name} does not match its checksum")

    def verify(self) -> None:
        for name in {content: name for name, content in self.index.files.items()}.values():
            for _ in self.runs(name):
                pass

    def extract(self, directory: Path) -> None:
        """Extract into an empty directory. No symbolic link is made, so no name can escape."""
        trees = {name.partition("/")[0] for name in self.index.directories}
        trees |= {name.partition("/")[0] for name in self.index.files if "/" in name}
        modes = dict.fromkeys(trees, 0o700) | self.index.directories
        for name in sorted(modes):
            (directory / name).mkdir()
            (directory / name).chmod(modes[name] | 0o700)
        written: dict[Content, Path] = {}
        for name, content in sorted(self.index.files.items(), key=lambda item: item[1].start):
            if content in written:
                files.link_or_copy(written[content], directory / name)
                continue
            written[content] = directory / name
            with written[content].open("xb") as file:
                os.fchmod(file.fileno(), content.mode)
                file.truncate(content.size)
                for offset, data in self.runs(name):
                    file.seek(offset)
                    file.write(data)

    def _read_index(self) -> Index:
        status = os.fstat(self._file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise HostError(f"{self.name} is not a regular file; a restore can't read a stream")
        if not (header := _HEADER.match(self._file.read(64))):
            raise HostError(f"{self.name} is not a spacebox backup")
        if (version := int(header[1])) > FORMAT:
            message = f"{self.name} was written by a newer spacebox (format {version}); upgrade"
            raise HostError(message)
        end = self._file.seek(max(status.st_size - _TRAILER.size, 0))
        length, expected, last_word = _TRAILER.unpack(self._file.read().ljust(_TRAILER.size))
        if last_word != _LAST_WORD:
            raise self._damaged("its end is missing, so it was probably cut short")
        # Checked before it is loaded, or a damaged length could fill the memory.
        start, digest = self._file.seek(max(end - length, 0)), hashlib.sha256()
        for offset in range(start, end, _WINDOW):
            digest.update(self._file.read(min(_WINDOW, end - offset)))
        if digest.digest() != expected:
            raise self._damaged("its index does not match its checksum")
        self._file.seek(start)
        try:
            index = Index.model_validate_json(self._file.read(length))
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise self._damaged(f"its index is not valid: {problem}") from None
        if DATABASE not in index.files:
            raise self._damaged("it holds no database")
        return index

    def _damaged(self, how: str) -> HostError:
        return HostError(f"{self.name} is damaged: {how}")


def _runs(fd: int) -> Iterator[tuple[int, bytes]]:
    """Blocks of zeros go too, since some filesystems report no holes."""
    for start, end in files.extents(fd):
        for offset in range(start, end, _WINDOW):
            window = os.pread(fd, min(_WINDOW, end - offset), offset)
            blocks = (window[at : at + _BLOCK] for at in range(0, len(window), _BLOCK))
            at = offset
            for empty, alike in groupby(blocks, _ZEROS.startswith):
                data = b"".join(alike)
                if not empty:
                    yield at, data
                at += len(data)
