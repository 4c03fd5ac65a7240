"""The jail, read from a live VMM."""

import os
from pathlib import Path

import pytest

from spacebox.host import cgroups
from tests.support import lines, status

root_only = pytest.mark.skipif(os.geteuid() != 0, reason="needs root: sudo make test")


@pytest.fixture
def vmm(server, box):
    return Path(f"/proc/{server.jail(box.id).program.pid}")


def test_it_has_namespaces_of_its_own(vmm):
    for name in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup"):
        assert (vmm / "ns" / name).readlink() != Path("/proc/self/ns", name).readlink()
    assert {row.split(":")[0].strip() for row in lines(vmm / "net/dev")[2:]} <= {"lo", "tap0"}
    assert "00000000" not in [row.split()[1] for row in lines(vmm / "net/route")]  # No default.
    assert (vmm / "environ").read_bytes() in (b"", b"PWD=/\0")


def test_it_has_no_privilege_and_two_filters(server, vmm):
    fields = status(vmm.name)
    assert {fields[f"Cap{kind}"] for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {"0" * 16}
    assert (fields["NoNewPrivs"], fields["Seccomp"]) == ("1", "2")
    # A server warns of a VMM that was built without a filter of its own.
    filters = "1" if "has no seccomp filter" in server.log else "2"
    assert {status(task.name)["Seccomp_filters"] for task in (vmm / "task").iterdir()} == {filters}


@root_only
def test_each_has_a_uid_of_its_own(server, box, fresh):
    found = [status(server.jail(each.id).program.pid) for each in (box, fresh)]
    assert found[0]["Uid"] != found[1]["Uid"]
    for fields in found:
        assert int(min(fields["Uid"].split() + fields["Gid"].split())) > 65535
        assert fields["Groups"] == ""


def test_it_sees_only_its_own_files_and_can_write_only_its_own(box, vmm):
    assert {p.name for p in (vmm / "root/dev").iterdir()} <= {"kvm", "urandom", "null", "net"}
    assert not (box.info.runtime == "firecracker" and (vmm / "root/proc").exists())
    assert {p.name for p in (vmm / "root").iterdir()} <= {
        *("vm", "usr", "lib", "lib64", "etc", "dev", "proc", "sys")
    }
    assert not (vmm / "root/etc/passwd").exists()
    assert not (vmm / "root/usr/bin/sh").exists()
    mounts = [row.split() for row in lines(vmm / "mountinfo")]
    writable = {m[4] for m in mounts if m[5].startswith("rw") and not m[4].startswith("/dev/")}
    assert writable - {"/proc", "/vm/sockets"} - {"/vm/state", "/vm/dirty"} == {"/vm/disk"}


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
