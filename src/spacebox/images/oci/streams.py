"""Sequential readers: a slice of a file, decompression, and digest checks."""

import gzip
import hashlib
import os
import zlib
from collections.abc import Iterator
from typing import Protocol

import zstandard

from spacebox.model.errors import InvalidRequestError

CHUNK = 256 * 1024

_GZIP, _ZSTD = b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE = b"\x2a\x4d\x18"
# Four bytes of zstd can stand for 128 KiB, so this much input gives about 16 MiB at most.
_ZSTD_STEP = 512
_UNSUPPORTED = {b"\xfd7zXZ\0": "xz", b"BZh91AY&SY": "bzip2"}


class Stream(Protocol):
    def read(self, size: int, /) -> bytes:
        """Return `size` bytes, or fewer only at the end."""


class FileSlice:
    def __init__(self, fd: int, start: int, size: int) -> None:
        self.fd, self.start, self.size = fd, start, size
        self.position = 0

    def read(self, size: int, /) -> bytes:
        data = os.pread(self.fd, min(size, self.size - self.position), self.start + self.position)
        self.position += len(data)
        return data

    @property
    def compression(self) -> str | None:
        start = os.pread(self.fd, min(10, self.size), self.start)
        for magic, name in _UNSUPPORTED.items():
            if start.startswith(magic):
                raise InvalidRequestError(f"{name} is not supported: use gzip, zstd or a plain tar")
        if start.startswith(_ZSTD) or (start[1:4] == _ZSTD_SKIPPABLE and start[0] >> 4 == 5):
            return "zstd"
        return "gzip" if start.startswith(_GZIP) else None


class DigestReader:
    def __init__(self, source: Stream, digest: str) -> None:
        self._source, self._digest = source, digest
        self._hash = hashlib.new(digest.partition(":")[0])

    def read(self, size: int, /) -> bytes:
        data = self._source.read(size)
        self._hash.update(data)
        return data

    def check(self) -> None:
        """Raise unless the digest matches. Call it after reading everything."""
        if self._hash.hexdigest() != self._digest.partition(":")[2]:
            raise InvalidRequestError(f"the content of {self._digest} does not match that digest")


class _Gunzip:
    def __init__(self, source: Stream) -> None:
        self._file = gzip.GzipFile(fileobj=source, mode="rb")  # type: ignore[call-overload]

    def read(self, size: int, /) -> bytes:
        try:
            return bytes(self._file.read(size))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InvalidRequestError(f"the gzip data is damaged: {error}") from None


def _unzstd(source: Stream) -> Iterator[bytes]:
    """Decompress frame by frame: zstandard's `stream_reader` accepts a truncated frame."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=128 * 1024 * 1024)
    frame = None
    while chunk := source.read(CHUNK):
        for start in range(0, len(chunk), _ZSTD_STEP):
            data = chunk[start : start + _ZSTD_STEP]
            while data:
                if frame is None or frame.eof:
                    frame = decompressor.decompressobj()
                yield frame.decompress(data)
                data = frame.unused_data
    if frame and not frame.eof:
        raise InvalidRequestError("the zstd data is cut short")


class _Unzstd:
    def __init__(self, source: Stream) -> None:
        self._pieces = _unzstd(source)
        self._buffer = bytearray()

    def read(self, size: int, /) -> bytes:
        try:
            while len(self._buffer) < size and (piece := next(self._pieces, None)) is not None:
                self._buffer += piece
        except zstandard.ZstdError as error:
            raise InvalidRequestError(f"the zstd data can't be read: {error}") from None
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data


def decompressed(source: Stream, compression: str | None) -> Stream:
    if compression == "zstd":
        return _Unzstd(source)
    return _Gunzip(source) if compression else source
