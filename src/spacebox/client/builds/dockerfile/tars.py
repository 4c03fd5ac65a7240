"""Writes reproducible tars, each named by its digest."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import shutil
import stat
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from spacebox.model.errors import InvalidRequestError
from spacebox.model.templates.builds import UNDATED

_DECOMPRESSORS: dict[bytes, Callable[[Path, str], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_LAYOUT_FILES = ("oci-layout", "index.json")
_ZSTD = b"\x28\xb5\x2f\xfd"
_CORRUPT = (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError)

# A path to read, or a file's content.
Member = Path | bytes


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def can_pack(path: Path) -> bool:
    return stat.S_IFMT(path.lstat().st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def pack(members: Mapping[str, Member], scratch: Path) -> tuple[str, Path]:
    with _new_file(scratch) as file, tarfile.open(fileobj=file, mode="w", encoding="utf-8") as tar:
        for name in sorted(members, key=lambda name: name.split("/")):
            _add(tar, name, members[name])
    return _named_by_digest(Path(file.name))


def image_archive(path: Path, scratch: Path) -> tuple[str, Path]:
    """Return the SHA-256 and path of an image archive. An OCI layout directory is packed first."""
    try:
        if not path.is_dir():
            return sha256_of(path), path
        if not all((path / name).is_file() for name in _LAYOUT_FILES):
            raise InvalidRequestError(
                f"{path} is no OCI layout: it needs oci-layout and index.json"
            )
        files = [*(path / name for name in _LAYOUT_FILES), *path.glob("blobs/*/*")]
        # Layouts may share their blobs through links.
        members = {file.relative_to(path).as_posix(): file.resolve() for file in files}
        return pack(members, scratch)
    except OSError as error:
        raise InvalidRequestError(f"{error.filename or path}: {error.strerror}") from None


def is_archive(path: Path) -> bool:
    """Return whether a file is a tar, by its content and not its name."""
    if _magic(path).startswith(_ZSTD):
        raise InvalidRequestError(f"{path.name} is in zstd, which ADD can't unpack; use COPY")
    try:
        with _decompressed(path) as stream:
            tarfile.TarInfo.frombuf(stream.read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
    except _CORRUPT:
        return False
    return True


def decompress(archive: Path, scratch: Path) -> tuple[str, Path]:
    try:
        with _new_file(scratch) as file, _decompressed(archive) as stream:
            shutil.copyfileobj(stream, file)
        with tarfile.open(file.name, "r:") as tar:
            tar.getmembers()  # Raises if the archive is truncated.
    except _CORRUPT as error:
        raise InvalidRequestError(f"{archive.name} can't be unpacked: {error}") from None
    return _named_by_digest(Path(file.name))


def _add(tar: tarfile.TarFile, name: str, member: Member) -> None:
    header = tarfile.TarInfo(name)
    header.mtime = UNDATED
    if isinstance(member, bytes):
        header.size = len(member)
        tar.addfile(header, io.BytesIO(member))
        return
    status = member.lstat()
    # Windows has no execute bit, so there everything gets one, as with Docker.
    header.mode = 0o755 if os.name == "nt" else stat.S_IMODE(status.st_mode)
    if stat.S_ISLNK(status.st_mode):
        header.type, header.mode = tarfile.SYMTYPE, 0o777
        header.linkname = os.readlink(member).replace(os.sep, "/")
        tar.addfile(header)
    elif stat.S_ISDIR(status.st_mode):
        header.type = tarfile.DIRTYPE
        tar.addfile(header)
    else:
        header.size = status.st_size
        with member.open("rb") as content:
            tar.addfile(header, content)


def _magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


@contextmanager
def _decompressed(path: Path) -> Iterator[IO[bytes]]:
    magic = _magic(path)
    opener = next((each for start, each in _DECOMPRESSORS.items() if magic.startswith(start)), None)
    with opener(path, "rb") if opener else path.open("rb") as stream:
        yield stream


def _new_file(scratch: Path) -> IO[bytes]:
    scratch.mkdir(parents=True, exist_ok=True)
    return tempfile.NamedTemporaryFile(dir=scratch, delete=False)


def _named_by_digest(path: Path) -> tuple[str, Path]:
    digest = sha256_of(path)
    return digest, path.replace(path.with_name(f"{digest}.tar"))
