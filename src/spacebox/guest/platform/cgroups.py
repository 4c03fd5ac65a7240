"""Process groups as cgroups, one for each command.

A timeout kills the whole cgroup. Its limits keep a fork bomb or a memory hog from starving the
agent or the next command.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from . import ProcessGroup

_ROOT = "/sys/fs/cgroup"
_CONTROLLERS = "+cpu +memory +pids"
_AGENT_RESERVE = 16 * 1024 * 1024
_MAX_SPARE = 8


class Cgroup:
    def __init__(self, path: str, max_tasks: int, agent_procs: int) -> None:
        """`agent_procs` is the open `cgroup.procs` file of the agent's own cgroup."""
        self.path = path
        os.mkdir(path)
        _write(f"{path}/pids.max", max_tasks)
        _write(f"{path}/memory.oom.group", 1)
        self._max_tasks: int | None = None
        self._agent_procs = agent_procs

    def limit(self, memory_mib: int | None, tasks: int | None) -> None:
        if memory_mib:
            _write(f"{self.path}/memory.max", memory_mib << 20)
            with suppress(FileNotFoundError):
                _write(f"{self.path}/memory.swap.max", 0)
        if tasks:  # The agent's threads count while it is in the cgroup.
            self._max_tasks = tasks
            _write(f"{self.path}/pids.max", tasks + len(os.listdir("/proc/self/task")))

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Move the agent in for a moment, so that a child is never outside the cgroup."""
        _write(f"{self.path}/cgroup.procs", 0)
        try:
            yield
        finally:
            os.write(self._agent_procs, b"0")
            if self._max_tasks:
                _write(f"{self.path}/pids.max", self._max_tasks)

    def freeze(self, frozen: bool) -> None:
        _write(f"{self.path}/cgroup.freeze", int(frozen))

    def kill(self) -> None:
        _write(f"{self.path}/cgroup.kill", 1)

    def ran_out_of_memory(self) -> bool:
        return b"\noom_kill 0\n" not in _read(f"{self.path}/memory.events")

    def cpu_seconds(self) -> float:
        return int(_read(f"{self.path}/cpu.stat").split()[1]) / 1e6

    def peak_memory(self) -> int:
        return int(_read(f"{self.path}/memory.peak"))

    def hit_process_limit(self) -> bool:
        return not _read(f"{self.path}/pids.events").startswith(b"max 0\n")

    def is_empty(self) -> bool:
        return b"populated 0" in _read(f"{self.path}/cgroup.events")

    def is_asleep(self) -> bool:
        if b"frozen 1" in _read(f"{self.path}/cgroup.events"):
            return False
        for thread in _read(f"{self.path}/cgroup.threads").split():
            with suppress(FileNotFoundError, ProcessLookupError):
                if _read(f"/proc/{int(thread)}/stat").rpartition(b") ")[2][:1] in b"RD":
                    return False
        return True


class Cgroups:
    """Reuses cgroups, because creating one costs as much as a small command."""

    def __init__(self) -> None:
        self._spare: list[Cgroup] = []
        self._retired: list[Cgroup] = []
        self._created = 0
        self._max_tasks = int(_read("/proc/sys/kernel/threads-max")) // 4
        _write(f"{_ROOT}/cgroup.subtree_control", _CONTROLLERS)
        for name in ("agent", "commands"):
            os.mkdir(f"{_ROOT}/{name}")
        self._agent_procs = os.open(f"{_ROOT}/agent/cgroup.procs", os.O_WRONLY)
        os.write(self._agent_procs, b"0")
        _write(f"{_ROOT}/agent/cpu.weight", 10000)
        _write(f"{_ROOT}/commands/cgroup.subtree_control", _CONTROLLERS)
        available = int(_read("/proc/meminfo").split(b"MemAvailable:")[1].split()[0]) * 1024
        _write(f"{_ROOT}/commands/memory.max", max(available - _AGENT_RESERVE, available // 2))

    def acquire(self, *, fresh: bool) -> Cgroup:
        if self._spare and not fresh:
            return self._spare.pop()
        self._created += 1
        return Cgroup(f"{_ROOT}/commands/{self._created}", self._max_tasks, self._agent_procs)

    def release(self, group: ProcessGroup, *, reusable: bool) -> bool:
        assert isinstance(group, Cgroup)
        reused = reusable and len(self._spare) < _MAX_SPARE and group.is_empty()
        (self._spare if reused else self._retired).append(group)
        return reused

    def sweep(self) -> None:
        for group in list(self._retired):
            with suppress(OSError):
                os.rmdir(group.path)
                self._retired.remove(group)

    def freeze_all(self, frozen: bool) -> None:
        _write(f"{_ROOT}/commands/cgroup.freeze", int(frozen))

    def any_process(self) -> bool:
        return b"populated 1" in _read(f"{_ROOT}/commands/cgroup.events")

    def kill_all(self) -> None:
        _write(f"{_ROOT}/commands/cgroup.kill", 1)


def _write(path: str, value: int | str) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)
