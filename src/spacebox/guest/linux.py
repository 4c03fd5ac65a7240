"""The system calls that Python does not wrap."""

import ctypes
import errno
import fcntl
import os
import socket
import struct

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_REMOUNT = 1, 2, 4, 32
MS_NOATIME, MS_BIND, MS_MOVE = 1024, 4096, 8192
SIOCSIFFLAGS, IFF_UP = 0x8914, 1

_libc = ctypes.CDLL(None, use_errno=True)
_SETGROUPS, _SETRESUID, _SETRESGID = {"x86_64": (116, 117, 119), "aarch64": (159, 147, 149)}[
    os.uname().machine
]


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    if not os.path.exists(target):
        os.makedirs(target)
    arguments = (source.encode(), target.encode(), kind.encode(), flags, options.encode())
    _check(_libc.mount(*arguments), target)


def unmount(target: str) -> None:
    lazily = 2
    _check(_libc.umount2(target.encode(), lazily), target)


def bring_up_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags))


def enter_namespace(fd: int) -> None:
    """Move this thread, and no other, into the namespace."""
    _check(_libc.setns(fd, 0))


def set_thread_credentials(uid: int, gid: int, groups: list[int]) -> None:
    """Change the user and groups of this thread only, keeping root as its saved uid.

    The C library's wrappers would change every thread. An exec drops the saved uid.
    """
    _check(_libc.syscall(_SETRESUID, 0, 0, 0))
    _check(_libc.syscall(_SETGROUPS, len(groups), (ctypes.c_uint * len(groups))(*groups)))
    _check(_libc.syscall(_SETRESGID, gid, gid, gid))
    _check(_libc.syscall(_SETRESUID, uid, uid, 0))


def keep_capabilities(keep: bool) -> None:
    """Say whether this thread keeps root's capabilities when it changes its user."""
    set_securebits, no_setuid_fixup = 28, 4
    _check(_libc.prctl(set_securebits, ctypes.c_ulong(no_setuid_fixup * keep), 0, 0, 0))


def preallocate(fd: int, offset: int, length: int) -> None:
    """Allocate blocks without changing the file's size, if its filesystem supports that."""
    keep_size = 1
    result = _libc.fallocate(fd, keep_size, ctypes.c_long(offset), ctypes.c_long(length))
    if ctypes.get_errno() != errno.EOPNOTSUPP:
        _check(result)


def inotify_init() -> int:
    return _check(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def inotify_add(fd: int, path: str, mask: int) -> int:
    return _check(_libc.inotify_add_watch(fd, os.fsencode(path), mask), path)


def inotify_remove(fd: int, watch: int) -> None:
    _libc.inotify_rm_watch(fd, watch)


def _check(result: int, path: str | None = None) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), path)
    return result
