"""The jail, read from a live VMM."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from spacebox.host.isolation.cgroups import CONTROLLERS
from spacebox.model.sandbox.spec import MIB
from spacebox.verify.checks import fixes
from spacebox.verify.context import CheckContext, check, error_of

_NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
_TOP_LEVEL = {"vm", "usr", "lib", "lib64", "etc", "dev", "proc", "sys"}
_DEVICES = {"kvm", "urandom", "null", "net"}
_WRITABLE = {"/proc", "/vm/disk", "/vm/sockets", "/vm/state", "/vm/dirty"}
_LIMIT_FILES = ("memory.limit_in_bytes", "memory.max", "cpu.cfs_quota_us", "cpu.max", "pids.max")
_LAST_ORDINARY_ID = 65535


@check("isolation.accelerator", "Guests run on KVM", fixes.GUESTS, needs_lab=False)
def accelerator(ctx: CheckContext) -> None:
    info = ctx.shared.box.info
    on_kvm = "anon_inode:kvm-vm" in _open_files(_vmm(ctx)).values()
    ctx.facts.append(f"{info.runtime} on {info.accelerator}")
    ctx.expect("the sandbox says what its VMM uses", info.accelerator, "kvm" if on_kvm else "tcg")
    if not on_kvm:
        why = "guests are emulated, and the emulator is no security boundary: only its jail is"
        ctx.warnings.append((why, "serve where KVM works; `spacebox doctor` says why it doesn't"))


@check("isolation.uid", "Each VMM has an unprivileged uid of its own", fixes.JAIL, needs_lab=False)
def uid(ctx: CheckContext) -> None:
    first = _status(_vmm(ctx))
    ctx.facts.append(f"uid {first['Uid'].split()[0]}")
    if os.geteuid() != 0:
        ctx.expect("the VMM is not root", "0" not in first["Uid"].split())
        why = "VMMs share this user's uid, so one that left its jail would have the user's files"
        ctx.warnings.append((why, "run the server, and this, as root"))
        return
    second = _status(Path(f"/proc/{ctx.vmm(ctx.server.create()).pid}"))
    ctx.nothing("two VMMs share no uid", {*first["Uid"].split()} & {*second["Uid"].split()})
    for fields in (first, second):
        ids = map(int, fields["Uid"].split() + fields["Gid"].split())
        ctx.nothing("no id is an ordinary user's", {n for n in ids if n <= _LAST_ORDINARY_ID})
        ctx.nothing("it is in no other group", fields["Groups"].split())


@check("isolation.capabilities", "The VMM has no capability to use", fixes.JAIL, needs_lab=False)
def capabilities(ctx: CheckContext) -> None:
    fields = _status(_vmm(ctx))
    for name in ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"):
        ctx.expect(f"{name} is empty", fields[name], "0" * 16)
    ctx.expect("no_new_privs is set", fields["NoNewPrivs"], "1")


@check("isolation.seccomp", "The VMM's system calls are filtered", fixes.JAIL, needs_lab=False)
def seccomp(ctx: CheckContext) -> None:
    # A container's own filter is on the server too, and is no part of the jail.
    inherited = int(_status(_server(ctx))["Seccomp_filters"])
    threads = []
    for task in (_vmm(ctx) / "task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            threads.append(_status(task))
    added = {int(each["Seccomp_filters"]) - inherited for each in threads}
    ctx.facts.append(f"{min(added)} filters on each of {len(threads)} threads")
    ctx.expect("each thread is in filter mode", {each["Seccomp"] for each in threads}, {"2"})
    if "has no seccomp filter" in ctx.server.log:
        ctx.expect("each thread has the jail's filter", added, {1})
        why = "this build of the VMM has no filter of its own; only the jail's applies"
        ctx.warnings.append((why, "use an official release of the VMM"))
    else:
        ctx.expect("each thread has the jail's filter and the VMM's", added, {2})


@check("isolation.namespaces", "The VMM has namespaces of its own", fixes.JAIL, needs_lab=False)
def namespaces(ctx: CheckContext) -> None:
    vmm, server = _vmm(ctx), _server(ctx)
    shared = [
        n for n in _NAMESPACES if (vmm / "ns" / n).readlink() == (server / "ns" / n).readlink()
    ]
    ctx.nothing(f"it shares none of {', '.join(_NAMESPACES)} with the server", shared)
    interfaces = {row[0].partition(":")[0] for row in _rows(vmm / "net/dev")[2:]}
    ctx.nothing("it has no interface but loopback and its tap", interfaces - {"lo", "tap0"})
    defaults = [row for row in _rows(vmm / "net/route") if row[1] == "00000000"]
    ctx.nothing("it has no default route", defaults)
    variables = {each.partition(b"=")[0] for each in (vmm / "environ").read_bytes().split(b"\0")}
    ctx.nothing("it has none of the server's environment", variables - {b"", b"PWD"})


@check("isolation.files", "The VMM sees and writes only its own files", fixes.JAIL, needs_lab=False)
def files(ctx: CheckContext) -> None:
    vmm = _vmm(ctx)
    root, mounts = vmm / "root", _rows(vmm / "mountinfo")
    ctx.control("its own disk is found", (root / "vm/disk").exists())
    ctx.nothing("its root holds nothing more", {*os.listdir(root)} - _TOP_LEVEL)
    ctx.nothing("it has no other device", {*os.listdir(root / "dev")} - _DEVICES)
    hidden = ["/etc/passwd", "/usr/bin/sh", str(ctx.server.paths.home)]
    hidden += ["/proc"] if ctx.shared.box.info.runtime == "firecracker" else []
    seen = [path for path in hidden if os.path.lexists(f"{root}{path}")]
    ctx.nothing("it sees no account, shell or spacebox home", seen)
    writable = {m[4] for m in mounts if m[5].startswith("rw") and not m[4].startswith("/dev/")}
    ctx.control("its own disk is writable", "/vm/disk" in writable)
    ctx.nothing("nothing else is writable", writable - _WRITABLE)
    ctx.facts.append(f"writable: {', '.join(sorted(writable))}")


@check("isolation.base", "The VMM can't change the shared base", fixes.JAIL, needs_lab=False)
def base(ctx: CheckContext) -> None:
    vmm = _vmm(ctx)
    routes = [fd for fd, target in _open_files(vmm).items() if "memory" in Path(target).name]
    routes += (vmm / "root/vm").glob("memory")
    ctx.control("the base snapshot's memory is found", bool(routes))
    for route in routes:
        error = error_of(partial(_rewrite_a_byte, route), OSError)
        refused = re.search("not permitted|denied|Read-only", str(error))
        ctx.expect("a write to it is refused", "refused" if refused else error, "refused")


@check("isolation.limits", "The VMM's resources are limited", fixes.JAIL, needs_lab=False)
def limits(ctx: CheckContext) -> None:
    box, vmm = ctx.shared.box, _vmm(ctx)
    shape, table = box.info, " ".join((vmm / "limits").read_text().split())
    largest = max(shape.disk_mib, shape.memory_mib) * MIB
    # These are the soft limits, which its system call filter keeps it from raising.
    for name, most in (("file size", largest), ("core file size", 0), ("open files", 1024)):
        ctx.expect(
            f"its {name} limit is {most}", re.findall(rf"Max {name} (\w+)", table), [str(most)]
        )
    values: dict[str, str] = {}
    for group in map(Path, ctx.jail(box).groups):
        if vmm.name in (group / "cgroup.procs").read_text().split():
            present = (group / name for name in _LIMIT_FILES if (group / name).exists())
            values |= {path.name.split(".")[0]: path.read_text().split()[0] for path in present}
    ctx.facts += [f"cgroup {name}: {value}" for name, value in values.items()]
    # An emulator needs its translation cache, and perhaps the holes of its base filled.
    highest = {"memory": (2 * shape.memory_mib + 256 + shape.memory_mib // 128) * MIB}
    highest |= {"cpu": shape.vcpu * 100_000 + 50_000, "pids": 999}
    notice = re.search(r"no cgroup limits on ([a-z, ]+)", ctx.server.log)
    for name in CONTROLLERS:
        if notice and name in notice[1]:
            fix = "run the server, and this, as root; see `spacebox doctor`"
            ctx.warnings.append((f"no cgroup limits its {name}", fix))
            continue
        value = values.get(name, "none")
        limited = value.isdecimal() and 0 < int(value) <= highest[name]
        ctx.expect(f"a cgroup limits its {name} to {highest[name]} or less", limited or value)


def _vmm(ctx: CheckContext) -> Path:
    return Path(f"/proc/{ctx.vmm(ctx.shared.box).pid}")


def _server(ctx: CheckContext) -> Path:
    return Path(f"/proc/{ctx.server.process.pid}")


def _rows(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text().splitlines()]


def _status(process: Path) -> dict[str, str]:
    rows = (line.partition(":") for line in (process / "status").read_text().splitlines())
    return {name: value.strip() for name, _, value in rows}


def _open_files(process: Path) -> dict[Path, str]:
    found = {}
    for fd in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            found[fd] = str(fd.readlink())
    return found


def _rewrite_a_byte(path: Path) -> None:
    """Write back a byte's own value, since real sandboxes may share this file."""
    with path.open("r+b", 0) as file:
        os.pwrite(file.fileno(), os.pread(file.fileno(), 1, 0), 0)
