"""How to get the same bytes from mksquashfs for the same tar.

tar2sqfs would need no help, but 1.2 writes lz4 blocks that grow, which unsquashfs refuses.
"""

import os
import struct
from pathlib import Path

from spacebox.model.errors import HostError

# Of the superblock: the root inode's place in the inode table, and where that table starts.
_SUPERBLOCK = struct.Struct("<32xHI26xQ")
_BLOCK_HEADER_BYTES, _BLOCK_BYTES = 2, 8192
_TIME_BYTES = range(8, 12)


def options(processors: int) -> list[str]:
    return [
        *("-tar", "-comp", "lz4", "-noappend", "-no-progress", "-quiet", "-exit-on-error"),
        *("-processors", str(processors), "-mem", "128M"),
        *("-mkfs-time", "0", "-root-mode", "755", "-root-uid", "0", "-root-gid", "0"),
        # The search compares each file with all others of its size, and before 4.7 has a race.
        "-no-duplicates",
        "-noI",  # For `clear_root_time`.
    ]


def clear_root_time(image: Path) -> None:
    """With -tar, mksquashfs 4.5 ignores -root-time and writes the present."""
    with image.open("r+b", buffering=0) as file:
        superblock = file.read(_SUPERBLOCK.size).ljust(_SUPERBLOCK.size, b"\xff")
        offset, block, table = _SUPERBLOCK.unpack(superblock)
        for byte in _TIME_BYTES:
            headers = 1 + (offset + byte) // _BLOCK_BYTES  # An inode can span two blocks.
            position = table + block + offset + byte + headers * _BLOCK_HEADER_BYTES
            if position >= os.fstat(file.fileno()).st_size:
                raise HostError("mksquashfs wrote no sound image")
            os.pwrite(file.fileno(), b"\0", position)
