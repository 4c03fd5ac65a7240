"""The jail's system call filter: an allow-list, compiled by libseccomp.

Each VMM adds a filter of its own on top. Whatever is not listed fails with ENOSYS, so that a newer
C library falls back to an older call instead of dying.
"""

import ctypes
import errno
import functools
import os
import socket

from spacebox.model.errors import HostError

_ALLOWED = """
    accept accept4 access arch_prctl bind brk clock_getres clock_gettime clock_nanosleep close
    close_range connect dup dup2 dup3 epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2
    epoll_wait eventfd2 execve exit exit_group faccessat faccessat2 fadvise64 fallocate fcntl
    fdatasync flock fstat fstatfs fsync ftruncate futex get_mempolicy getcwd getdents64 getegid
    geteuid getgid getpeername getpid getppid getrandom getrlimit getrusage getsockname getsockopt
    gettid gettimeofday getuid ioctl listen lseek lstat madvise membarrier memfd_create mincore
    mmap mprotect mremap msync munmap nanosleep newfstatat open openat pipe pipe2 poll ppoll prctl
    pread64 preadv preadv2 pselect6 pwrite64 pwritev pwritev2 read readlink readlinkat
    readv recvfrom recvmsg restart_syscall rseq rt_sigaction rt_sigpending rt_sigprocmask
    rt_sigreturn rt_sigtimedwait sched_getaffinity sched_yield seccomp select sendmsg sendto
    set_robust_list set_tid_address setsockopt shutdown sigaltstack signalfd4 socketpair stat
    statfs statx sysinfo tgkill time timerfd_create timerfd_gettime timerfd_settime tkill umask
    uname unlink unlinkat write writev
"""

_ALLOWED_ONLINE = "recvmmsg sendmmsg"
_ALLOW = 0x7FFF_0000
_FAIL_WITH_ENOSYS = 0x0005_0000 | errno.ENOSYS
_MASKED_EQUAL = 7
_CLONE_THREAD = 0x0001_0000
_CLONE_ANY_NAMESPACE = 0x7E02_0000

_ALL_BITS = 0xFFFF_FFFF

# A system call, and its conditions as (argument index, mask, required value).
_Rule = tuple[str, list[tuple[int, int, int]]]


def _rules(online: bool) -> list[_Rule]:
    rules: list[_Rule] = [(name, []) for name in _ALLOWED.split()]
    # Allow new threads, but not new processes.
    rules.append(("clone", [(0, _CLONE_THREAD | _CLONE_ANY_NAMESPACE, _CLONE_THREAD)]))
    # It may read its limits, but not raise the soft one on the size of its files.
    rules.append(("prlimit64", [(2, 2**64 - 1, 0)]))
    if not online:
        return [*rules, ("socket", [(0, _ALL_BITS, socket.AF_UNIX)])]
    # No Unix sockets: a jail on the host's network could reach the host's abstract sockets.
    rules += [("socket", [(0, _ALL_BITS, family)]) for family in (socket.AF_INET, socket.AF_INET6)]
    rules.append(
        ("socket", [(0, _ALL_BITS, socket.AF_NETLINK), (2, _ALL_BITS, socket.NETLINK_ROUTE)])
    )
    return rules + [(name, []) for name in _ALLOWED_ONLINE.split()]


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@functools.cache
def compiled_filter(*, online: bool = False, also: tuple[str, ...] = ()) -> bytes:
    """Compile the filter. `online` allows network sockets, and `also` names extra calls."""
    try:
        lib = ctypes.CDLL("libseccomp.so.2")
    except OSError as error:
        raise HostError("libseccomp is not installed; run `spacebox setup`") from error
    lib.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(lib.seccomp_init(_FAIL_WITH_ENOSYS))
    try:
        for name, conditions in [*_rules(online), *((name, []) for name in also)]:
            number = lib.seccomp_syscall_resolve_name(name.encode())
            if number < 0:  # This architecture has no such call.
                continue
            tests = [_Comparison(index, _MASKED_EQUAL, *masked) for index, *masked in conditions]
            array = (_Comparison * len(tests))(*tests)
            _check(lib.seccomp_rule_add_array(context, _ALLOW, number, len(tests), array))
        with open(os.memfd_create("seccomp"), "rb") as program:
            _check(lib.seccomp_export_bpf(context, program.fileno()))
            program.seek(0)
            return program.read()
    finally:
        lib.seccomp_release(context)


def _check(result: int) -> None:
    if result < 0:
        raise HostError(f"libseccomp failed: {os.strerror(-result)}")
