"""Unpacks a guest's untrusted tar into an empty directory.

tarfile's own filters are missing from some of the Pythons that we support.
"""

import io
import os
import re
import shutil
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from spacebox.client.files.transfer.download_limits import DownloadLimits
from spacebox.model.errors import ForbiddenError, SpaceboxError

MAX_DEPTH = 128
MAX_HEADER_BYTES = 32 * 1024

_WINDOWS = os.name == "nt"
# Names that Windows treats specially: separators, drives, streams and devices. It also strips
# trailing dots and spaces, which turns ".. " into the parent directory.
_NOT_ON_WINDOWS = re.compile(
    r'[\\:*?"<>|\x00-\x1f]|[. ]$|^(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|$)',
    re.IGNORECASE,
)

# The mode and time of each directory. They are set last, since a mode may forbid writing into it.
Directories = dict[Path, tuple[int, float]]


def extract(archive: IO[bytes], root: Path, limits: DownloadLimits) -> Directories:
    extraction = _Extraction(root, limits)
    try:
        for member, content in _members(archive):
            extraction.add(member, content)
    except (tarfile.TarError, OverflowError, ValueError, IndexError) as error:
        raise SpaceboxError(f"the sandbox sent a broken archive: {error}") from error
    return extraction.directories


def is_real_directory(path: Path) -> bool:
    """Return whether it is a directory, and not a symlink or a Windows junction."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return False
    is_name_surrogate = getattr(status, "st_reparse_tag", 0) & 0x20000000
    return stat.S_ISDIR(status.st_mode) and not is_name_surrogate


class _LimitedReader:
    """Limits reads, since tarfile loads a header into memory at whatever size it claims."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell = file.seek, file.tell
        self.remaining: float = MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.remaining:
            raise ValueError(f"a header is larger than {MAX_HEADER_BYTES} bytes")
        self.remaining -= size
        return self._file.read(size)


def _members(archive: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    source = _LimitedReader(archive)
    with tarfile.TarFile(fileobj=cast(io.BytesIO, source), encoding="utf-8") as tar:
        while member := tar.next():
            if member.size < 0 or member.issparse() or tar.pax_headers:
                raise ValueError(f"{member.name!r} has a header that no sandbox's agent writes")
            source.remaining = float("inf")
            yield member, tar.extractfile(member) if member.isreg() else None
            source.remaining = MAX_HEADER_BYTES
            vars(tar)["members"].clear()  # Otherwise tarfile keeps every header in memory.
        # tarfile takes a damaged header for the end, but a real end is a block of zeros.
        archive.seek(tar.offset)
        if archive.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it is damaged or cut short")


class _Extraction:
    def __init__(self, root: Path, limits: DownloadLimits) -> None:
        self._root = root
        self._limits = limits
        self._bytes = self._entries = 0
        self.directories: Directories = {}

    def add(self, member: tarfile.TarInfo, content: IO[bytes] | None) -> None:
        self._count(member.size)
        target = self._locate(member.name)
        if is_real_directory(target):
            if not member.isdir():
                raise ValueError(f"{member.name!r} is both a directory and something else")
        else:
            target.unlink(missing_ok=True)
        if member.isdir():
            target.mkdir(exist_ok=True)
            os.utime(target, (member.mtime, member.mtime))  # A bad time must fail now, not later.
            self.directories[target] = member.mode & 0o777, member.mtime
        elif member.issym():
            target.symlink_to(member.linkname)
        elif member.islnk():
            self._link(member, target)
        elif content:
            with target.open("xb") as file:
                shutil.copyfileobj(content, file)
            os.utime(target, (member.mtime, member.mtime))
            target.chmod(member.mode & 0o777)

    def _count(self, size: int) -> None:
        self._entries += 1
        self._bytes += size
        self._limits.check_entries(self._entries)
        self._limits.check_bytes(self._bytes)

    def _locate(self, name: str) -> Path:
        """Return an entry's path and create its parents, checking each on disk: case may fold."""
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if name.startswith("/") or ".." in parts:
            raise ForbiddenError(f"the archive's {name!r} leads outside the destination")
        if _WINDOWS and any(map(_NOT_ON_WINDOWS.search, parts)):
            raise ForbiddenError(f"the archive's {name!r} is not a name that Windows can hold")
        if len(parts) > MAX_DEPTH:
            raise ForbiddenError(
                f"the archive's {name[:80]!r}... is over {MAX_DEPTH} levels deep; "
                "pack it with tar in the sandbox, and download that file"
            )
        directory = self._root
        for part in parts[:-1]:
            directory /= part
            if is_real_directory(directory):
                continue
            if os.path.lexists(directory):
                raise ForbiddenError(f"the archive's {name!r} leads through a link or a file")
            self._count(0)
            directory.mkdir()
        return directory.joinpath(*parts[-1:])

    def _link(self, member: tarfile.TarInfo, target: Path) -> None:
        source = self._locate(member.linkname)
        if source.is_symlink():  # On some systems, os.link would follow the symlink.
            target.symlink_to(os.readlink(source))
        elif source.is_file():
            os.link(source, target)
        else:
            raise ForbiddenError(f"the archive's {member.name!r} links to a file that it lacks")
