"""What drivers share when they run an instance in a jail: starting, watching and measuring it."""

import asyncio
import os
import re
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from spacebox.host.isolation import netns, netns_helper
from spacebox.host.isolation.jail import Jail, Jailer, JailSpec
from spacebox.host.processes import boot_id
from spacebox.host.threads import in_launch_thread
from spacebox.model.errors import HostError, UnavailableError
from spacebox.model.sandbox.spec import ResourceUsage
from spacebox.runtime.base import InstanceError
from spacebox.util.redaction import CONSOLE_FOLLOWS

_TAIL_LINES = 30
_TAIL_CHARACTERS = 4000
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MICROSECONDS_PER_TICK = 1_000_000 // os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class JailNamespace:
    """The network namespace of a jail."""

    jail: Jail

    @property
    def id(self) -> str:
        return f"{self.jail.monitor.pid}/{self.jail.monitor.started}"

    def listen(self) -> list[int]:
        if (program := self.jail.program) is None:
            raise HostError("its VM has ended")
        return netns.listen(program)


@dataclass(frozen=True)
class JailedInstance:
    """The methods of `Instance` that need nothing but the jail."""

    _jail: Jail

    @classmethod
    def adopt(cls, directory: Path) -> Self | None:
        jail = Jail.find(directory)
        return cls(jail) if jail else None

    @property
    def directory(self) -> Path:
        return self._jail.directory

    @property
    def is_alive(self) -> bool:
        return self._jail.monitor.exists()

    @property
    def predates_host_boot(self) -> bool:
        return self._jail.monitor.boot != boot_id()

    @property
    def network_namespace(self) -> JailNamespace:
        return JailNamespace(self._jail)

    async def wait(self) -> None:
        await self._jail.wait()

    async def destroy(self) -> None:
        await self._jail.destroy()

    def set_frozen(self, frozen: bool) -> bool:
        if program := self._jail.program:
            program.send(signal.SIGSTOP if frozen else signal.SIGCONT)
        return program is not None

    def with_console(self, problem: str) -> str:
        return _with_console(problem, self._jail)

    def move(self, directory: Path) -> Self:
        self.directory.rename(directory)
        return type(self)(replace(self._jail, directory=directory))

    def has_own_seccomp_filter(self) -> bool:
        return self._jail.program_filters_itself()

    def usage(self) -> ResourceUsage:
        try:
            if (program := self._jail.program) is None:
                raise ProcessLookupError
            proc = Path(f"/proc/{program.pid}")
            stat = (proc / "stat").read_bytes().rpartition(b")")[2].split()
            tap = (proc / "net/dev").read_text().partition(f"{netns_helper.TAP}:")[2].split()
        except OSError:
            raise UnavailableError("the VM has just ended") from None
        quota, period = self._limit("cpu.cfs_quota_us"), self._limit("cpu.cfs_period_us")
        return ResourceUsage(
            cpu_max=self._limit("cpu.max") or (f"{quota} {period}" if quota else "max"),
            cpu_usage_usec=(int(stat[11]) + int(stat[12])) * _MICROSECONDS_PER_TICK,
            memory_max=int(self._limit("memory.max", "memory.limit_in_bytes") or 0),
            memory_current=int(stat[21]) * os.sysconf("SC_PAGE_SIZE"),
            pids_max=int(self._limit("pids.max") or 0),
            pids_current=int(stat[17]),
            network_tx_bytes=int(tap[0]) if tap else 0,
            network_rx_bytes=int(tap[8]) if tap else 0,
        )

    def _limit(self, *names: str) -> str | None:
        for path in (Path(group, name) for group in self._jail.groups for name in names):
            with suppress(OSError):
                return path.read_text().strip()
        return None


@asynccontextmanager
async def starting(jailer: Jailer, spec: JailSpec) -> AsyncIterator[Jail]:
    """Start a jail, and destroy it again unless the body succeeds."""
    start = asyncio.ensure_future(in_launch_thread(jailer.start, spec))
    try:
        yield await asyncio.shield(start)
    except BaseException as error:
        await asyncio.wait([start])
        if jail := Jail.find(spec.directory):
            await jail.destroy()
            if isinstance(error, InstanceError):
                raise InstanceError(_with_console(error.message, jail)) from error
        raise


def console_tail(jail: Jail) -> str:
    """The last lines of a destroyed jail's console, safe to print on a terminal."""
    lines = _UNPRINTABLE.sub("", jail.console_tail()).strip().splitlines()
    tail = "\n".join(lines[-_TAIL_LINES:])[-_TAIL_CHARACTERS:]
    # A panic's first line gives the cause, and a long trace can push it out of the tail.
    panics = [line[:200] for line in lines if "Kernel panic" in line]
    return tail if not panics or panics[-1] in tail else f"{panics[-1]}\n{tail}"


def _with_console(problem: str, jail: Jail) -> str:
    tail = console_tail(jail)
    return f"{problem}{CONSOLE_FOLLOWS}{tail}" if tail else problem
