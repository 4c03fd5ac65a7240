"""Puts a change to files on the disk before it is acknowledged, so that it outlasts the VM."""

import errno
import os
from contextlib import suppress


def sync_file(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EROFS):  # A pipe or a device has no such thing.
            raise


def sync_entry(path: str) -> None:
    """Its directory. ext4 commits in order, so the directories that were made for it go too."""
    with suppress(FileNotFoundError, NotADirectoryError):
        try:
            fd = os.open(os.path.dirname(path.rstrip("/")) or "/", os.O_DIRECTORY)
        except PermissionError:  # One may write in a directory that one can't read.
            os.sync()
            return
        try:
            sync_file(fd)
        finally:
            os.close(fd)
