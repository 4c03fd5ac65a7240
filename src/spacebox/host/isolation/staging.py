"""Lets a jail's unprivileged uid reach files that lie under root's private directories.

bubblewrap finds its sources by path, as that uid. So root first mounts them at a neutral place, in
a mount namespace that only the launching thread and its children ever see.
"""

import ctypes
import os
import stat
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_STAGING_DIRECTORY = Path("/run")
_CLONE_NEWNS = 0x0002_0000
_MS_BIND = 0x1000
_MS_SLAVE_RECURSIVE = 0x8_0000 | 0x4000

_libc = ctypes.CDLL(None, use_errno=True)


def with_staged(sources: Sequence[Path], uid: int, launch: Callable[[list[Path]], T]) -> T:
    """Call `launch` with paths at which `uid` can reach each of `sources`."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(launch(_stage(sources, uid)))
        except BaseException as error:
            result.set_exception(error)

    # Use a throwaway thread, so that no other work ever runs in the new namespace.
    threading.Thread(target=run, name="staging").start()
    return result.result()


def _stage(sources: Sequence[Path], uid: int) -> list[Path]:
    _check(_libc.unshare(_CLONE_NEWNS), "unshare")
    _mount("none", Path("/"), flags=_MS_SLAVE_RECURSIVE)
    fds = []
    try:
        for source in sources:  # Open them first: the new mount may hide some.
            fds.append(os.open(source, os.O_PATH))
        _mount("stage", _STAGING_DIRECTORY, filesystem=b"tmpfs", options=b"mode=755,size=64k")
        return [_place(fd, _STAGING_DIRECTORY / str(index), uid) for index, fd in enumerate(fds)]
    finally:
        for fd in fds:
            os.close(fd)


def _place(fd: int, target: Path, uid: int) -> Path:
    status = os.fstat(fd)
    if stat.S_ISCHR(status.st_mode):
        # Make a separate device node, so that the uid needn't be in the device's group.
        os.mknod(target, stat.S_IFCHR | 0o600, status.st_rdev)
        os.chown(target, uid, uid)
        return target
    if stat.S_ISDIR(status.st_mode):
        target.mkdir()
    else:
        target.touch()
    _mount(f"/proc/thread-self/fd/{fd}", target, flags=_MS_BIND)
    return target


def _mount(
    source: str,
    target: Path,
    *,
    filesystem: bytes | None = None,
    flags: int = 0,
    options: bytes | None = None,
) -> None:
    result = _libc.mount(source.encode(), bytes(target), filesystem, ctypes.c_ulong(flags), options)
    _check(result, f"mount {target}")


def _check(result: int, call: str) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}")
