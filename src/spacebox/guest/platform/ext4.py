"""Mounts, grows and freezes the ext4 of a disk or a volume."""

import errno
import fcntl
import os
import struct

from .. import linux
from ..linux import MS_NOATIME, MS_RDONLY, MS_REMOUNT

_BLOCK_BYTES = 4096
_RESIZE_FS, _FREEZE = 0x4008_6610, 0xC004_5877


def mount(device: str, path: str) -> None:
    # Zeroing the inode tables would fill the sparse file on the host.
    linux.mount(device, path, "ext4", MS_NOATIME, "noinit_itable,discard")


def mount_read_only(device: str, path: str) -> None:
    # It is quicker to mount without loading the journal, which has been replayed already, and
    # without listing the metadata blocks, which guards them only against writes.
    linux.mount(device, path, "ext4", MS_RDONLY, "noload,noblock_validity")


def grow(top: str, size: int) -> None:
    """`top` is a path to its mount point."""
    fd = os.open(top, os.O_DIRECTORY)
    try:
        # The kernel zeroes the new inode tables at once, unless it expects to do that later.
        linux.mount("", top, flags=MS_REMOUNT | MS_NOATIME, options="init_itable")
        fcntl.ioctl(fd, _RESIZE_FS, struct.pack("Q", size // _BLOCK_BYTES))
    finally:
        os.close(fd)
        linux.mount("", top, flags=MS_REMOUNT | MS_NOATIME, options="noinit_itable")


def freeze(fd: int) -> None:
    """Leave it as clean as an unmount would, although it may still be in use."""
    if os.fstatvfs(fd).f_flag & os.ST_RDONLY:  # An error may have stopped its journal.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    try:
        fcntl.ioctl(fd, _FREEZE, 0)
    except OSError as error:
        if error.errno != errno.EBUSY:  # It is frozen already.
            raise
