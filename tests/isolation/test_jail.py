"""The jail, read from a live VMM."""

import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from spacebox.host import cgroups, files, seccomp
from tests.support import REPOSITORY, environment, lines, status

root_only = pytest.mark.skipif(os.geteuid() != 0, reason="needs root: sudo make test")


@pytest.fixture
def vmm(server, box):
    return Path(f"/proc/{server.jail(box.id).program.pid}")


def test_it_has_namespaces_of_its_own(vmm):
    for name in ("user", "mnt", "pid", "net", "ipc", "uts"):
        assert (vmm / "ns" / name).readlink() != Path("/proc/self/ns", name).readlink()
    assert [row.split(":")[0].strip() for row in lines(vmm / "net/dev")[2:]] == ["lo"]
    assert (vmm / "environ").read_bytes() in (b"", b"PWD=/\0")


def test_it_has_no_privilege_and_two_filters(vmm):
    fields = status(vmm.name)
    assert {fields[f"Cap{kind}"] for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {"0" * 16}
    assert (fields["NoNewPrivs"], fields["Seccomp"], fields["Seccomp_filters"]) == ("1", "2", "2")


@root_only
def test_each_has_a_uid_of_its_own(server, box, fresh):
    found = [status(server.jail(each.id).program.pid) for each in (box, fresh)]
    assert found[0]["Uid"] != found[1]["Uid"]
    for fields in found:
        assert int(min(fields["Uid"].split() + fields["Gid"].split())) > 65535
        assert fields["Groups"] == ""


def test_it_sees_only_its_own_files_and_can_write_only_its_disk(vmm):
    assert {p.name for p in (vmm / "root").iterdir()} <= {
        *("vm", "usr", "lib", "lib64", "etc", "dev", "proc", "run")
    }
    assert not (vmm / "root/etc/passwd").exists()
    assert not (vmm / "root/usr/bin/sh").exists()
    mounts = [row.split() for row in lines(vmm / "mountinfo")]
    writable = {m[4] for m in mounts if m[5].startswith("rw") and not m[4].startswith("/dev/")}
    assert writable - {"/proc", "/run"} == {"/vm/disk"}


def test_it_cannot_change_the_shared_base(vmm):
    routes = [fd for fd in (vmm / "fd").iterdir() if "memory" in str(fd.readlink())]
    routes += (vmm / "root/vm").glob("memory")
    assert routes
    for route in routes:
        with (
            pytest.raises(OSError, match=r"not permitted|denied|Read-only"),
            route.open("r+b", 0) as file,
        ):
            file.write(b"x")


def test_it_is_limited(server, box, vmm):
    found = cgroups.discover()
    if found.missing:
        pytest.skip("this user has no cgroups: sudo make test")
    values = {}
    for group in map(Path, server.jail(box.id).groups):
        assert vmm.name in lines(group / "cgroup.procs")
        for name in (
            "memory.limit_in_bytes",
            "memory.max",
            "cpu.cfs_quota_us",
            "cpu.max",
            "pids.max",
        ):
            if (group / name).exists():
                values[name.split(".")[0]] = int((group / name).read_text().split()[0])
    assert 512 * 2**20 < values["memory"] <= 1280 * 2**20
    assert 0 < values["cpu"] <= 150_000
    assert values["pids"] < 1000
    assert f"Max file size {4 * 2**30} {4 * 2**30}" in " ".join(
        (vmm / "limits").read_text().split()
    )


@pytest.mark.parametrize(
    "attempt",
    [
        "socket.socket(socket.AF_INET)",
        "os.fork()",
        "os.setsid()",
        "os.kill(os.getpid(), 0)",
        "os.chmod('/proc/self/fd/1', 0o600)",
    ],
)
def test_the_filter_refuses(attempt, tmp_path):
    (tmp_path / "filter").write_bytes(seccomp.compiled_filter())
    code = (
        f"import os, socket; socket.socket(socket.AF_UNIX); print('allowed', flush=True); {attempt}"
    )
    with (tmp_path / "filter").open("rb") as rules:
        jail = ["bwrap", "--ro-bind", "/", "/", "--unshare-net", "--seccomp", "0"]
        result = subprocess.run(
            [*jail, sys.executable, "-c", code], stdin=rules, capture_output=True
        )
    assert result.stdout == b"allowed\n"
    assert b"Function not implemented" in result.stderr


@root_only
def test_a_plain_user_can_serve_and_doctor_names_what_they_lack(server):
    """As a plain user the whole suite shows this; as root, this test does."""
    nobody = 65534

    def copy(source, target):
        files.copy_sparse(Path(source), Path(target))

    top = Path(tempfile.mkdtemp(dir="/var/tmp"))
    for shelf in ("images", "bases"):
        shutil.copytree(server.paths.home / shelf, top / "cache" / shelf, copy_function=copy)
    for path in (top, *top.rglob("*")):
        os.chown(path, nobody, nobody)
    # Python and the checkout may lie under root's private directories.
    needed = {Path(sys.base_prefix), Path(sys.prefix), REPOSITORY}
    closed = {p for path in needed for p in (path, *path.parents) if not p.stat().st_mode & 0o001}
    view = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"]
    view += [word for path in closed - needed for word in ("--tmpfs", path)]
    for path in sorted(needed):
        view += [word for parent in reversed(path.parents) for word in ("--dir", parent)]
        view += ["--ro-bind", path, path]
    script = """
        trap '"$0" -m spacebox down' EXIT
        "$0" -m spacebox doctor
        "$0" -m spacebox run -- sh -c 'echo "hello from $(id -un)"'
    """
    user = [
        "setpriv",
        f"--reuid={nobody}",
        f"--regid={nobody}",
        "--clear-groups",
        "--inh-caps=-all",
    ]
    try:
        result = subprocess.run(
            [*view, *user, "sh", "-ec", textwrap.dedent(script), sys.executable],
            env=environment(top / "home", cache=top / "cache", accelerator="tcg"),
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    finally:
        shutil.rmtree(top)
    assert "hello from user" in result.stdout, result.stderr
    assert "no limits on cpu, memory, pids" in result.stdout
    assert "VMMs share this user's uid" in result.stdout
