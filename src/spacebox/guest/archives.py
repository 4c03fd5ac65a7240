"""Directories in and out as tar streams. `tarfile` blocks, so each gets a thread and a pipe."""

import errno
import os
import tarfile
import threading
from collections.abc import Callable
from typing import BinaryIO

from .requests import RefusalError
from .transfers import Transfer

# Names would be looked up through the image's NSS modules, which our C library can't load.
vars(tarfile).update(pwd=None, grp=None)


class _Piped(Transfer):
    """The thread inherits the credentials of the worker that starts it: the user's."""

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
            self._error = RefusalError("invalid_request", f"not a valid tar archive: {error}")
        except Exception as error:
            self._error = error

    def _finish(self) -> None:
        self._thread.join()
        if self._error:
            raise self._error


class TarDownload(_Piped):
    def __init__(self, path: str) -> None:
        names = sorted(os.listdir(path))
        _check_readable(path)

        def pack(pipe: BinaryIO) -> None:
            with tarfile.open(fileobj=pipe, mode="w|", bufsize=64 * 1024) as archive:
                for name in names:
                    archive.add(os.path.join(path, name), name)

        ours, theirs = os.pipe()
        super().__init__(ours, open(theirs, "wb"), pack)  # noqa: SIM115

    def read(self, size: int) -> bytes:
        data = super().read(size)
        if not data:
            self._finish()
        return data


class TarUpload(_Piped):
    def __init__(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

        def unpack(pipe: BinaryIO) -> None:
            with _Extractor.open(fileobj=pipe, mode="r|", bufsize=64 * 1024) as archive:
                archive.extractall(path, (_checked(member, path) for member in archive))
            while pipe.read(64 * 1024):  # The archive's padding.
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


class _StrictMember(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictMember":
        """tarfile takes a damaged or missing header for the archive's end. Only zeros are."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


class _Extractor(tarfile.TarFile):
    tarinfo = _StrictMember
    extraction_filter = staticmethod(lambda member, _: member)

    def chown(self, *_: object, **__: object) -> None:
        """Files belong to the user who uploads them."""


def _check_readable(directory: str) -> None:
    """Now, while the refusal can still name the file. Later it could only cut the stream."""
    pending = [directory]
    while pending:
        with os.scandir(pending.pop()) as listing:
            for item in listing:
                if item.is_dir(follow_symlinks=False):
                    pending.append(item.path)
                elif item.is_file(follow_symlinks=False) and not os.access(item.path, os.R_OK):
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), item.path)


def _checked(member: tarfile.TarInfo, root: str) -> tarfile.TarInfo:
    for name in (member.name, member.linkname if member.islnk() else ""):
        if name.startswith("/") or ".." in name.split("/"):
            raise RefusalError("invalid_request", f"the archive's {name} leaves the directory")
    # As tar does. Otherwise tarfile can't overwrite a link or a read-only file.
    target = os.path.join(root, member.name)
    if not member.isdir() and (os.path.islink(target) or os.path.isfile(target)):
        os.unlink(target)
    return member
