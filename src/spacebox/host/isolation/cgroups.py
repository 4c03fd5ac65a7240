"""CPU, memory and task limits for a jail, on cgroup v1 or v2."""

import asyncio
import errno
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

CONTROLLERS = ("cpu", "memory", "pids")
_PERIOD_US = 100_000
_SERVER_GROUP = "server"


@dataclass(frozen=True)
class JailLimits:
    cpus: float
    memory_bytes: int
    tasks: int
    file_bytes: int
    open_files: int = 1024


@dataclass(frozen=True)
class Cgroups:
    """The parent directory, for each available controller, where this server creates groups."""

    version: int
    parents: dict[str, Path]

    @property
    def missing(self) -> list[str]:
        return [name for name in CONTROLLERS if name not in self.parents]

    def directories(self, name: str) -> list[Path]:
        return sorted({parent / name for parent in self.parents.values()})

    def create(self, name: str, limits: JailLimits) -> list[Path]:
        """Make the group. A process joins it by writing 0 to each of the returned files."""
        for directory in self.directories(name):
            directory.mkdir(exist_ok=True)
        for controller, parent in self.parents.items():
            for file, value in self._settings(limits)[controller].items():
                path = parent / name / file
                if "sw" not in file or path.exists():  # Swap accounting is optional.
                    path.write_text(str(value))
        # On v1, a thread that moves itself avoids a global lock that takes tens of milliseconds.
        join = "tasks" if self.version == 1 else "cgroup.procs"
        return [directory / join for directory in self.directories(name)]

    def _settings(self, limits: JailLimits) -> dict[str, dict[str, int | str]]:
        quota = int(limits.cpus * _PERIOD_US)
        if self.version == 2:
            return {
                "cpu": {"cpu.max": f"{quota} {_PERIOD_US}"},
                "memory": {"memory.max": limits.memory_bytes, "memory.swap.max": 0},
                "pids": {"pids.max": limits.tasks},
            }
        if parent := self.parents.get("cpu"):
            quota = _v1_quota(parent, quota)
        return {
            "cpu": {"cpu.cfs_period_us": _PERIOD_US, "cpu.cfs_quota_us": quota},
            "memory": {
                "memory.limit_in_bytes": limits.memory_bytes,
                "memory.memsw.limit_in_bytes": limits.memory_bytes,
            },
            "pids": {"pids.max": limits.tasks},
        }


def limit_cpus(directories: list[Path], cpus: float) -> bool:
    """Change the CPU limit of a jail's groups. Returns False if none of them has one."""
    quota = int(cpus * _PERIOD_US)
    for group in directories:
        if (file := group / "cpu.max").exists():
            return bool(file.write_text(f"{quota} {_PERIOD_US}"))
        if (file := group / "cpu.cfs_quota_us").exists():
            return bool(file.write_text(str(_v1_quota(group.parent, quota))))
    return False


def _v1_quota(parent: Path, quota: int) -> int:
    """Cap the quota at the ancestors' quotas. v1 refuses a higher one, unlike v2."""
    for group in (parent, *parent.parents):
        with suppress(FileNotFoundError):
            ceiling = int((group / "cpu.cfs_quota_us").read_text())
            period = int((group / "cpu.cfs_period_us").read_text())
            if ceiling > 0:
                quota = min(quota, ceiling * _PERIOD_US // period)
    return quota


async def remove(directory: Path) -> None:
    """Remove a group whose processes were killed, waiting for the last one to exit."""
    async with asyncio.timeout(60):
        while True:
            try:
                directory.rmdir()
            except OSError as error:
                if error.errno == errno.EBUSY:
                    await asyncio.sleep(0.005)
                    continue
                if error.errno != errno.ENOENT:
                    raise
            return


def discover(proc: Path = Path("/proc/self")) -> Cgroups:
    own = _own_groups(proc)
    if any(name in own for name in CONTROLLERS):
        usable = [name for name in CONTROLLERS if name in own and os.access(own[name][1], os.W_OK)]
        return Cgroups(1, {name: own[name][1] for name in usable})
    if "" not in own:
        return Cgroups(2, {})
    return Cgroups(2, _claim_v2(*own[""], contained=_shares_group_with_init(proc)))


def _shares_group_with_init(proc: Path) -> bool:
    """Whether we share PID 1's cgroup, as in a container. No VM can then outlive that group."""
    try:
        return (proc.parent / "1/cgroup").read_text() == (proc / "cgroup").read_text()
    except OSError:
        return False


def _own_groups(proc: Path) -> dict[str, tuple[Path, Path]]:
    """Map each controller to its mount point and our group there. v2's name is empty."""
    membership = {}
    for line in (proc / "cgroup").read_text().splitlines():
        _, names, group = line.split(":", 2)
        membership.update(dict.fromkeys(names.split(","), Path(group)))
    groups = {}
    for line in (proc / "mountinfo").read_text().splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, point = mount.split()[3:5]
        kind, options = filesystem.split()[0], filesystem.split()[-1]
        for name in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
            if name in membership and membership[name].is_relative_to(root):
                groups[name] = Path(point), point / membership[name].relative_to(root)
    return groups


def _claim_v2(mount: Path, own: Path, *, contained: bool) -> dict[str, Path]:
    """Create a `spacebox` group as high up as we may write, so that VMs outlive our own group.

    A privileged container can write the host's whole tree, but its VMs stay in its own group, so
    that they count towards its limits and are removed with it.
    """
    ancestors = [group for group in (own, *own.parents) if group.is_relative_to(mount)]
    if contained:
        ancestors = [own.parent if own.name == _SERVER_GROUP else own]
    top = next((g for g in reversed(ancestors) if os.access(g / "cgroup.procs", os.W_OK)), None)
    if top is None:
        return {}
    names = [n for n in CONTROLLERS if n in (top / "cgroup.controllers").read_text().split()]
    enable = " ".join(f"+{name}" for name in names)
    try:
        if top == own and (top / "cgroup.type").exists():
            # Only the root group may have both processes and child controllers, so move out.
            (top / _SERVER_GROUP).mkdir(exist_ok=True)
            for pid in (top / "cgroup.procs").read_text().split() if contained else ["0"]:
                with suppress(ProcessLookupError):
                    (top / _SERVER_GROUP / "cgroup.procs").write_text(pid)
        (top / "cgroup.subtree_control").write_text(enable)
        (top / "spacebox").mkdir(exist_ok=True)
        (top / "spacebox/cgroup.subtree_control").write_text(enable)
    except OSError:
        return {}
    return dict.fromkeys(names, top / "spacebox")
