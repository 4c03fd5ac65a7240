"""Runs a program in a detached jail that sees only its own files, and finds it again later.

A jail is three processes: bubblewrap, the program inside it, and a `tail` that keeps the end of the
program's output in bounded memory and writes it to a file on exit. They are recorded on disk before
the program starts, so a crash of the server can't leave an untracked process.
"""

import json
import os
import resource
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

from spacebox.host import files, programs
from spacebox.host.isolation import cgroups, netns, seccomp, staging
from spacebox.host.isolation.cgroups import Cgroups, JailLimits
from spacebox.host.processes import ProcessId, spawn_detached

CONSOLE_BYTES = 64 * 1024
LIBRARIES = tuple(map(Path, ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")))
JAIL_RECORD = "jail.json"
_CONSOLE = "console.log"
_SCRATCH_BYTES = 4096

# Waits until we have recorded it, joins the cgroups named before "--", then executes the rest.
_LAUNCHER = """
read -r _ || exit 1
echo 500 > /proc/self/oom_score_adj
while [ "$1" != -- ]; do echo 0 > "$1" || exit 1; shift; done
shift
exec "$@" {stdin}
"""


@dataclass(frozen=True)
class JailSpec:
    name: str
    directory: Path
    argv: Sequence[str]
    limits: JailLimits
    # Keyed by the path inside the jail.
    read_only: Mapping[str, Path] = field(default_factory=dict)
    writable: Mapping[str, Path] = field(default_factory=dict)
    # Programs that get a private copy in memory, rather than a mount.
    copied: Mapping[str, Path] = field(default_factory=dict)
    # Files that exist only in the jail's memory, and so may hold secrets.
    contents: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    # A small tmpfs, for sockets. We open its files through `Jail.reach`.
    scratch: str | None = None
    proc: bool = False
    # Public files, directories and devices, mounted at the same paths as on the host.
    system: Sequence[Path] = ()
    devices: Sequence[Path] = ()
    # Our descriptors, keyed by their number inside the jail.
    fds: Mapping[int, int] = field(default_factory=dict)
    # "none", "tap" and "gated" get their own namespace: empty, with one tap, or with the program's
    # connections redirected to the sockets of `netns.listen`. "host" shares the host's.
    network: Literal["none", "tap", "gated", "host"] = "none"
    # No secrets here: anyone on the host can read it.
    environment: Mapping[str, str] = field(default_factory=dict)
    # Its uid and gid appear as 0, which gives it no privilege.
    map_to_root: bool = False
    extra_syscalls: tuple[str, ...] = ()
    # Pipes. A gated program starts when `block_fd`'s is closed. `status_fd` gets bubblewrap's JSON.
    block_fd: int | None = None
    status_fd: int | None = None


@dataclass(frozen=True)
class Jail:
    directory: Path
    monitor: ProcessId
    console: ProcessId
    groups: list[str]

    @classmethod
    def find(cls, directory: Path) -> Self | None:
        try:
            record = json.loads((directory / JAIL_RECORD).read_bytes())
        except (FileNotFoundError, ValueError):  # Only a power cut tears it, and that ends the VM.
            return None
        monitor, console = ProcessId(**record["monitor"]), ProcessId(**record["console"])
        return cls(directory, monitor, console, record["groups"])

    def record(self) -> None:
        record = {"monitor": asdict(self.monitor), "console": asdict(self.console)}
        text = json.dumps(record | {"groups": self.groups})
        files.write_atomic(self.directory / JAIL_RECORD, text.encode(), durable=False)

    @property
    def program(self) -> ProcessId | None:
        return next(iter(self.monitor.children()), None)

    def reach(self, path: str) -> Path:
        """Return our path to a jail's file. Don't follow its last part: it may be a symlink."""
        if (program := self.program) is None:
            raise FileNotFoundError("the jail holds no program")
        return Path(f"/proc/{program.pid}/root{path}")

    def program_filters_itself(self) -> bool:
        """Whether the program has added a seccomp filter of its own to the jail's."""
        program = self.program
        return bool(program and _seccomp_filters(program.pid) > _seccomp_filters(os.getpid()) + 1)

    def allow_file_size(self, size: int) -> None:
        """Let the program write files of this size. Blocks."""
        if (program := self.program) is None:
            raise ProcessLookupError("the jail holds no program")
        # Root may lack the capability to change another user's limits, as in a container.
        prefix = _as_user(Path(f"/proc/{program.pid}").stat().st_uid) if os.geteuid() == 0 else []
        programs.run(*prefix, "prlimit", f"--pid={program.pid}", f"--fsize={size}:")

    async def wait(self) -> None:
        await self.monitor.wait()

    async def destroy(self) -> None:
        """Kill the processes and free their resources. Safe to repeat."""
        if program := self.program:
            # Kill only the program, so that bubblewrap reaps it and leaves no orphan.
            program.send(signal.SIGKILL)
            await self.monitor.wait()
        elif self.monitor.exists() or self.console.exists():
            # The program hasn't started, or the monitor is gone. It can't leave the process group.
            with suppress(ProcessLookupError):
                os.killpg(self.monitor.pid, signal.SIGKILL)
            await self.monitor.wait()
        await self.console.wait()
        for group in self.groups:
            await cgroups.remove(Path(group))
        (self.directory / JAIL_RECORD).unlink(missing_ok=True)

    def console_tail(self) -> str:
        """Return the end of the program's output. It is available once the jail is destroyed."""
        try:
            return (self.directory / _CONSOLE).read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return ""


@dataclass(frozen=True)
class Jailer:
    cgroups: Cgroups
    uid_base: int

    def start(self, spec: JailSpec) -> Jail:
        """Start a jail, blocking briefly. On failure, destroy what `Jail.find` then returns."""
        with ExitStack() as stack:
            output_read, output = _pipe(stack)
            gate_read, gate = _pipe(stack)
            log = stack.enter_context((spec.directory / _CONSOLE).open("wb")).fileno()
            tail = [programs.require("tail"), "-c", str(CONSOLE_BYTES)]
            console = spawn_detached(tail, {0: output_read, 1: log, 2: log})

            # Two nodes on one machine may each have a copy of a sandbox.
            group = f"spacebox-{spec.name}-{console.pid}"
            groups = [str(directory) for directory in self.cgroups.directories(group)]
            Jail(spec.directory, console, console, groups).record()
            joins = self.cgroups.create(group, spec.limits)

            filter_read, filter_write = os.pipe()
            stack.callback(os.close, filter_read)
            with open(filter_write, "wb") as pipe:
                online = spec.network in ("gated", "host")
                pipe.write(seccomp.compiled_filter(online=online, also=spec.extra_syscalls))
            fds = {1: output, 2: output, **spec.fds, 0: gate_read}
            stdin = "< /dev/null"
            if 0 in spec.fds:  # Pass it first: the shell can't name a descriptor above 9.
                stdin = "<&{0} {0}<&-".format(_pass_fd(spec.fds[0], fds))
            options = ["--seccomp", _pass_fd(filter_read, fds)]
            for target, source in spec.copied.items():
                content = stack.enter_context(source.open("rb")).fileno()
                options += ["--perms", "0555", "--file", _pass_fd(content, fds), target]
            for target, data in spec.contents.items():
                content = _memfd_with(stack, data)
                options += ["--perms", "0444", "--file", _pass_fd(content, fds), target]
            if spec.status_fd is not None:
                options += ["--json-status-fd", _pass_fd(spec.status_fd, fds)]
            if spec.network in ("tap", "gated"):
                # bubblewrap reports when its namespaces exist, and blocks until we return.
                ready_read, ready_write = os.pipe()
                ready = stack.enter_context(open(ready_read, "rb"))
                our_copy = stack.enter_context(open(ready_write, "wb"))
                options += ["--info-fd", _pass_fd(ready_write, fds)]
                block_fd = _pipe(stack)[0] if spec.block_fd is None else spec.block_fd
                options += ["--block-fd", _pass_fd(block_fd, fds)]

            def launch(prefix: list[str], sources: list[Path]) -> ProcessId:
                bubblewrap = _bubblewrap(spec, sources, options)
                script = _LAUNCHER.format(stdin=stdin)
                argv = ["/bin/sh", "-c", script, "jail", *map(str, joins), "--"]
                return spawn_detached([*argv, *prefix, *bubblewrap], fds)

            sources = [*spec.read_only.values(), *spec.writable.values(), *spec.devices]
            if os.geteuid() == 0:
                # No other live process has the console's pid, so no other jail has this uid.
                uid = self.uid_base + console.pid
                for path in spec.writable.values():
                    os.chown(path, uid, uid)
                drop = _as_user(uid)
                monitor = staging.with_staged(sources, uid, lambda staged: launch(drop, staged))
            else:
                monitor = launch([], sources)

            jail = Jail(spec.directory, monitor, console, groups)
            jail.record()
            _set_rlimits(monitor.pid, spec.limits)
            os.write(gate, b"\n")
            if spec.network in ("tap", "gated"):
                our_copy.close()
                if ready.read() and spec.network == "tap" and (program := jail.program):
                    netns.add_tap(program)
            return jail


def _seccomp_filters(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("Seccomp_filters:")[1].split()[0])


def _pipe(stack: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        stack.callback(os.close, end)
    return ends


def _memfd_with(stack: ExitStack, data: bytes) -> int:
    """Return a descriptor from which `data` can be read."""
    fd = os.memfd_create("contents")
    stack.callback(os.close, fd)
    os.pwrite(fd, data, 0)
    return fd


def _pass_fd(fd: int, fds: dict[int, int]) -> str:
    """Add `fd` to those that the child gets, and return its number there."""
    number = max(fds) + 1
    fds[number] = fd
    return str(number)


def _set_rlimits(pid: int, limits: JailLimits) -> None:
    for kind, value in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_NOFILE, limits.open_files),
    ):
        resource.prlimit(pid, kind, (value, value))
    # A soft limit, so that `allow_file_size` needs no privilege.
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (limits.file_bytes, hard))


def _as_user(uid: int) -> list[str]:
    return [programs.require("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


def _bubblewrap(spec: JailSpec, sources: list[Path], options: list[str]) -> list[str]:
    argv = [programs.require("bwrap"), "--unshare-all", "--unshare-user", "--unshare-cgroup"]
    argv += ["--as-pid-1", "--cap-drop", "ALL", "--hostname", "jail", *options]
    if spec.network == "host":
        argv.append("--share-net")
    if spec.map_to_root:
        argv += ["--uid", "0", "--gid", "0"]
    for name, value in spec.environment.items():
        argv += ["--setenv", name, value]
    for path in spec.system:
        if path.is_symlink() and path.parent == Path("/"):
            argv += ["--symlink", str(path.readlink()), str(path)]
        elif path.exists():
            argv += ["--ro-bind", str(path), str(path)]
    targets = [
        *(("--ro-bind", target) for target in spec.read_only),
        *(("--bind", target) for target in spec.writable),
        *(("--dev-bind", str(device)) for device in spec.devices),
    ]
    for (option, target), source in zip(targets, sources, strict=True):
        argv += [option, str(source), target]
    if spec.scratch:
        argv += ["--size", str(_SCRATCH_BYTES), "--tmpfs", spec.scratch]
    if spec.proc:
        argv += ["--proc", "/proc"]
    return [*argv, "--remount-ro", "/", "--chdir", "/", "--", *spec.argv]
