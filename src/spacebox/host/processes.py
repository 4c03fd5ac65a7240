"""Starts detached processes, and identifies them reliably after a server restart."""

import asyncio
import fcntl
import functools
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@dataclass(frozen=True)
class ProcessId:
    """Identifies a process. Pids are reused, so it includes the start time and the boot id."""

    pid: int
    started: int
    boot: str

    @classmethod
    def of(cls, pid: int) -> Self:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return cls(pid, int(fields[19]), boot_id())

    def exists(self) -> bool:
        try:
            return self == self.of(self.pid)
        except (FileNotFoundError, ProcessLookupError):
            return False

    def children(self) -> list[Self]:
        try:
            pids = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()
            found = [self.of(int(pid)) for pid in pids]
        except (FileNotFoundError, ProcessLookupError):
            return []
        return found if self.exists() else []

    def send(self, number: signal.Signals) -> None:
        if (fd := self._open()) is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(fd, number)
            os.close(fd)

    async def wait(self) -> None:
        """Wait for the exit, and reap the process if it is our child."""
        if (fd := self._open()) is None:
            return
        loop = asyncio.get_running_loop()
        exited = asyncio.Event()
        loop.add_reader(fd, exited.set)
        try:
            await exited.wait()
            with suppress(ChildProcessError):
                os.waitid(os.P_PIDFD, fd, os.WEXITED | os.WNOHANG)
        finally:
            loop.remove_reader(fd)
            os.close(fd)

    def _open(self) -> int | None:
        try:
            fd = os.pidfd_open(self.pid)
        except OSError:
            if self.exists():
                raise
            return None
        if self.exists():
            return fd
        os.close(fd)
        return None


def spawn_detached(argv: Sequence[str], fds: Mapping[int, int]) -> ProcessId:
    """Start a program in a session of its own; it gets our descriptor `fds[n]` as its `n`."""
    with ExitStack() as stack:
        actions = []
        for target, source in fds.items():
            # Duplicate it above all targets, or one dup2 could overwrite the source of the next.
            duplicate = fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, max(fds) + 1)
            stack.callback(os.close, duplicate)
            actions.append((os.POSIX_SPAWN_DUP2, duplicate, target))
        pid = os.posix_spawn(
            argv[0],
            list(argv),
            {},
            file_actions=actions,
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGINT, signal.SIGHUP),
        )
    return ProcessId.of(pid)
