"""Reads a Linux kernel's image."""

import gzip
import mmap
import re
import struct
from pathlib import Path

from spacebox.host import programs
from spacebox.model.errors import HostError

_GZIP = b"\x1f\x8b"
_DECOMPRESSORS = {b"\x02\x21\x4c\x18": "lz4", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz"}
_BANNER = re.compile(rb"Linux version (\d[!-~]{0,63}) ")

# By a file's device, inode and time of change. Every sandbox links to one of a few files.
_releases: dict[tuple[int, int, int], str | None] = {}


def bootable(image: bytes) -> bytes:
    """Return the image uncompressed, as VMMs boot it. That skips a slow self-extraction."""
    if image[0x202:0x206] == b"HdrS":  # An x86 bzImage.
        offset, length = struct.unpack_from("<II", image, 0x248)
        start = (image[0x1F1] + 1) * 512 + offset
        image = image[start : start + length]
        if program := _DECOMPRESSORS.get(image[:4]):
            return programs.run(program, "-dc", stdin=image[:-4])  # Less the unpacked size.
        if not image.startswith(_GZIP):
            raise HostError("the kernel is compressed with none of gzip, lz4, xz and zstd")
    return gzip.decompress(image) if image.startswith(_GZIP) else image


def release_of(path: Path) -> str | None:
    """Return what `uname -r` prints under this uncompressed kernel. None if it is no kernel."""
    status = path.stat()
    key = status.st_dev, status.st_ino, status.st_mtime_ns
    if status.st_size and key not in _releases:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            banner = _BANNER.search(image)
            _releases[key] = banner[1].decode() if banner else None
    return _releases.get(key)
