"""Process groups as cgroups, one for each command.

A timeout kills the whole cgroup. Its limits keep a fork bomb or a memory hog from starving the
agent or the next command. Commands see only the cgroup that holds them all, so a container that one
starts is under it too, and is frozen, killed and limited with the rest.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from .. import linux
from . import ProcessGroup

_CONTROLLERS = "+cpu +memory +pids"
_CLONE_NEWCGROUP = 0x0200_0000
_AGENT_RESERVE = 16 * 1024 * 1024
_MAX_SPARE = 8


class _Files(NamedTuple):
    """One cgroup's directory, by its path from the hierarchy's root."""

    root_fd: int
    path: str

    def make(self, name: str) -> "_Files":
        os.mkdir(path := f"{self.path}/{name}", dir_fd=self.root_fd)
        return _Files(self.root_fd, path)

    def remove(self) -> None:
        os.rmdir(self.path, dir_fd=self.root_fd)

    def read(self, name: str) -> bytes:
        return _read(f"{self.path}/{name}", self.root_fd)

    def write(self, name: str, value: int | str) -> None:
        fd = os.open(f"{self.path}/{name}", os.O_WRONLY, dir_fd=self.root_fd)
        try:
            os.write(fd, str(value).encode())
        finally:
            os.close(fd)


class Cgroup:
    def __init__(self, files: _Files, max_tasks: int, agent_procs: int) -> None:
        """`agent_procs` is the open `cgroup.procs` file of the agent's own cgroup."""
        self.files = files
        files.write("pids.max", max_tasks)
        files.write("memory.oom.group", 1)
        self._max_tasks: int | None = None
        self._agent_procs = agent_procs

    def limit(self, memory_mib: int | None, tasks: int | None) -> None:
        if memory_mib:
            self.files.write("memory.max", memory_mib << 20)
            with suppress(FileNotFoundError):
                self.files.write("memory.swap.max", 0)
        if tasks:  # The agent's threads count while it is in the cgroup.
            self._max_tasks = tasks
            self.files.write("pids.max", tasks + len(os.listdir("/proc/self/task")))

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Move the agent in for a moment, so that a child is never outside the cgroup."""
        self.files.write("cgroup.procs", 0)
        try:
            yield
        finally:
            os.write(self._agent_procs, b"0")
            if self._max_tasks:
                self.files.write("pids.max", self._max_tasks)

    def freeze(self, frozen: bool) -> None:
        self.files.write("cgroup.freeze", int(frozen))

    def kill(self) -> None:
        self.files.write("cgroup.kill", 1)

    def ran_out_of_memory(self) -> bool:
        return b"\noom_kill 0\n" not in self.files.read("memory.events")

    def cpu_seconds(self) -> float:
        return int(self.files.read("cpu.stat").split()[1]) / 1e6

    def peak_memory(self) -> int:
        return int(self.files.read("memory.peak"))

    def hit_process_limit(self) -> bool:
        return not self.files.read("pids.events").startswith(b"max 0\n")

    def is_empty(self) -> bool:
        return b"populated 0" in self.files.read("cgroup.events")

    def is_asleep(self) -> bool:
        if b"frozen 1" in self.files.read("cgroup.events"):
            return False
        for thread in self.files.read("cgroup.threads").split():
            with suppress(FileNotFoundError, ProcessLookupError):
                if _read(f"/proc/{int(thread)}/stat").rpartition(b") ")[2][:1] in b"RD":
                    return False
        return True


class Cgroups:
    """Reuses cgroups, because creating one costs as much as a small command."""

    def __init__(self, root_fd: int) -> None:
        """`root_fd` is the open root of the whole hierarchy."""
        self._spare: list[Cgroup] = []
        self._retired: list[Cgroup] = []
        self._created = 0
        self._max_tasks = int(_read("/proc/sys/kernel/threads-max")) // 4
        root = _Files(root_fd, ".")
        available = root.read("cgroup.controllers").decode().split()
        root.write("cgroup.subtree_control", " ".join(f"+{name}" for name in available))
        agent, self._commands = root.make("agent"), root.make("commands")
        # A cgroup namespace has its root where its maker is at that moment.
        self._commands.write("cgroup.procs", 0)
        linux.unshare(_CLONE_NEWCGROUP)
        linux.mount("cgroup2", "/sys/fs/cgroup", "cgroup2", linux.MS_NOSUID | linux.MS_NODEV)
        self._agent_procs = os.open("agent/cgroup.procs", os.O_WRONLY, dir_fd=root_fd)
        os.write(self._agent_procs, b"0")
        agent.write("cpu.weight", 10000)
        self._commands.write("cgroup.subtree_control", _CONTROLLERS)
        memory = int(_read("/proc/meminfo").split(b"MemAvailable:")[1].split()[0]) * 1024
        self._commands.write("memory.max", max(memory - _AGENT_RESERVE, memory // 2))

    def acquire(self, *, fresh: bool) -> Cgroup:
        if self._spare and not fresh:
            return self._spare.pop()
        self._created += 1
        return Cgroup(self._commands.make(str(self._created)), self._max_tasks, self._agent_procs)

    def release(self, group: ProcessGroup, *, reusable: bool) -> bool:
        assert isinstance(group, Cgroup)
        reused = reusable and len(self._spare) < _MAX_SPARE and group.is_empty()
        (self._spare if reused else self._retired).append(group)
        return reused

    def sweep(self) -> None:
        for group in list(self._retired):
            with suppress(OSError):
                group.files.remove()
                self._retired.remove(group)

    def freeze_all(self, frozen: bool) -> None:
        self._commands.write("cgroup.freeze", int(frozen))

    def any_process(self) -> bool:
        return b"populated 1" in self._commands.read("cgroup.events")

    def kill_all(self) -> None:
        self._commands.write("cgroup.kill", 1)


def _read(path: str, dir_fd: int | None = None) -> bytes:
    fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)
