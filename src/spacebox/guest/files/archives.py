"""Uploads and downloads directories as tar streams. `tarfile` blocks, so each has a thread."""

import errno
import fcntl
import os
import tarfile
import threading
import zlib  # noqa: F401  # tarfile would import it too late, once the tools drive is out of reach.
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from ..requests import RequestError
from . import trees
from .transfers import Transfer

# Keep tarfile from looking up names: our C library can't load the template's NSS modules.
vars(tarfile).update(pwd=None, grp=None)

XATTR = "SCHILY.xattr."
_BLOCK = 256 * 1024


class _PipedTransfer(Transfer):
    """Runs `work` on a pipe, in a thread that inherits the worker's credentials: the user's."""

    def __init__(self, ours: int, theirs: BinaryIO, work: Callable[[BinaryIO], None]) -> None:
        super().__init__(ours)
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(theirs, work), daemon=True)
        self._thread.start()

    def _run(self, pipe: BinaryIO, work: Callable[[BinaryIO], None]) -> None:
        try:
            with pipe:
                work(pipe)
        except (tarfile.TarError, KeyError, OverflowError, ValueError) as error:
            self._error = RequestError("invalid_request", f"not a valid tar archive: {error}")
        except Exception as error:
            self._error = error

    def _finish(self) -> None:
        self._thread.join()
        if self._error:
            raise self._error


class Packer(tarfile.TarFile):
    shorten: trees.PathShortener

    def add_one(self, path: str, name: str, *, for_image: bool = True) -> None:
        """Add one entry. For an image, keep extended attributes and round times to seconds."""
        path = self.shorten(path)
        member = self.gettarinfo(path, name)
        if member is None:  # Tar can't hold a socket.
            return
        if for_image:
            member.mtime = int(member.mtime)
            with suppress(OSError):  # A template with no attributes at all refuses to list them.
                for key in os.listxattr(path, follow_symlinks=False):
                    value = os.getxattr(path, key, follow_symlinks=False)
                    member.pax_headers = {**member.pax_headers, XATTR + key: os.fsdecode(value)}
        if member.isreg():
            with open(path, "rb", buffering=0) as content:
                self.addfile(member, content)
        else:
            self.addfile(member)
        vars(self)["members"].clear()  # Otherwise tarfile keeps every member in memory.

    def add_tree(
        self, top: str, name: str, exclude: Container[str] = (), *, for_image: bool = True
    ) -> None:
        for path in trees.walk(top, exclude):
            self.add_one(path, name + path[len(top) :], for_image=for_image)


class TarDownload(_PipedTransfer):
    def __init__(self, fill: Callable[[Packer], None]) -> None:
        def pack(pipe: BinaryIO) -> None:
            sizes: dict[str, Any] = {"bufsize": _BLOCK, "copybufsize": _BLOCK}
            with (
                Packer.open(fileobj=pipe, mode="w|", **sizes) as packer,
                trees.PathShortener() as packer.shorten,
            ):
                fill(packer)

        ours, theirs = os.pipe()
        with suppress(OSError):
            fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, 4 * _BLOCK)
        super().__init__(ours, open(theirs, "wb"), pack)  # noqa: SIM115

    def read(self, size: int) -> bytes:
        data = super().read(size)
        if not data:
            self._finish()
        return data


class TarUpload(_PipedTransfer):
    def __init__(
        self,
        extractor: "type[Extractor]",
        path: str,
        members: Callable[[tarfile.TarFile], Iterator[tarfile.TarInfo]],
    ) -> None:
        def unpack(pipe: BinaryIO) -> None:
            with extractor.open(fileobj=pipe, mode="r|*", bufsize=64 * 1024) as archive:
                archive.extract_tree(path, members(archive))
            while pipe.read(64 * 1024):  # Discard the archive's padding.
                pass

        theirs, ours = os.pipe()
        super().__init__(ours, open(theirs, "rb"), unpack)  # noqa: SIM115

    def write(self, data: bytes) -> None:
        try:
            super().write(data)
        except BrokenPipeError:
            self._finish()

    def commit(self) -> None:
        self.close()
        self._finish()


class _SyncedTarUpload(TarUpload):
    def commit(self) -> None:
        super().commit()
        os.sync()


def download_directory(path: str) -> TarDownload:
    names = sorted(os.listdir(path))
    _check_readable(path)

    def fill(packer: Packer) -> None:
        for name in names:
            packer.add_tree(os.path.join(path, name), name, for_image=False)

    return TarDownload(fill)


def upload_directory(path: str) -> TarUpload:
    trees.make_directories(path)
    return _SyncedTarUpload(Extractor, path, iter)


class _StrictMember(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictMember":
        """Reject a damaged or missing header, which tarfile would take for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


class Extractor(tarfile.TarFile):
    tarinfo = _StrictMember
    extraction_filter = staticmethod(lambda member, _: member)

    def chown(self, *_: Any, **__: Any) -> None:
        """Do nothing: files belong to the user who uploads them."""

    def extract_tree(self, root: str, members: Iterator[tarfile.TarInfo]) -> None:
        """Do what `extractall` does, but without recursion and for paths beyond PATH_MAX."""
        directories, known_parent = [], None
        with trees.PathShortener() as shorten, trees.PathShortener() as shorten_link:
            for member in members:
                _check_stays_inside(member)
                path = os.path.join(root, member.name).rstrip("/")
                parent, member.name = os.path.split(path)
                if parent != known_parent and not _is_directory(parent, shorten):
                    trees.make_directories(parent)
                known_parent, target = parent, shorten(path)
                if member.islnk():
                    member.linkname = shorten_link(os.path.join(root, member.linkname))
                # Unlink first, as tar does: tarfile can't overwrite a link or a read-only file.
                if not member.isdir() and (os.path.islink(target) or os.path.isfile(target)):
                    os.unlink(target)
                self.extract(member, os.path.dirname(target), set_attrs=not member.isdir())
                if member.isdir():
                    directories.append((path, member))
            # Set these last: a mode may forbid writes, and each write changes the mtime.
            for path, member in sorted(directories, key=lambda each: each[0], reverse=True):
                with suppress(tarfile.ExtractError):
                    target = shorten(path)
                    self.chown(member, target, False)
                    self.utime(member, target)
                    self.chmod(member, target)


def _is_directory(path: str, shorten: trees.PathShortener) -> bool:
    try:
        return os.path.isdir(shorten(path))
    except FileNotFoundError:
        return False


def _check_readable(top: str) -> None:
    """Check before the download starts, while an error can still name the file."""
    pending = [top]
    with trees.PathShortener() as shorten:
        while pending:
            directory = pending.pop()
            with os.scandir(shorten(directory)) as listing:
                for item in listing:
                    path = os.path.join(directory, item.name)
                    trees.check_length(path)
                    if item.is_dir(follow_symlinks=False):
                        pending.append(path)
                    elif item.is_file(follow_symlinks=False) and not os.access(item.path, os.R_OK):
                        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)


def _check_stays_inside(member: tarfile.TarInfo) -> None:
    for name in (member.name, member.linkname if member.islnk() else ""):
        if name.startswith("/") or ".." in name.split("/"):
            raise RequestError("invalid_request", f"the archive's {name} leaves the directory")
