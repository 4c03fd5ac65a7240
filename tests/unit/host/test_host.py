import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from spacebox.host import files
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.host.isolation import cgroups
from spacebox.host.processes import ProcessId
from spacebox.images.debian import sources_from, without_login


def fill(folder):
    (folder / "file").write_text("whole")


def test_the_cache_builds_once_for_concurrent_callers(tmp_path):
    builds = []

    def get(_):
        folder = ArtifactCache(tmp_path).get("key", lambda into: (builds.append(into), fill(into)))
        return (folder / "file").read_text()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(get, range(8))) == ["whole"] * 8
    assert len(builds) == 1


def test_a_killed_build_is_ignored_and_cleaned_up(tmp_path):
    script = f"""
import os, pathlib
from spacebox.host.artifact_cache import ArtifactCache
def build(folder):
    (folder / "file").write_text("half")
    os.kill(os.getpid(), 9)
ArtifactCache(pathlib.Path({str(tmp_path)!r})).get("key", build)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert ArtifactCache(tmp_path).find("key") is None
    assert (ArtifactCache(tmp_path).get("key", fill) / "file").read_text() == "whole"
    assert not list(tmp_path.glob("*partial*"))


def test_a_cache_outlives_its_source(tmp_path):
    cache = ArtifactCache(tmp_path / "home", ArtifactCache(tmp_path / "cache"))
    cache.get("key", fill)
    files.remove_tree(tmp_path / "cache")
    assert (cache.get("key", pytest.fail) / "file").read_text() == "whole"


def test_a_sparse_copy_stays_sparse(tmp_path):
    files.create_sparse(tmp_path / "a", 2**36)
    with (tmp_path / "a").open("r+b") as file:
        os.pwrite(file.fileno(), b"data", 2**35)
    files.copy_sparse(tmp_path / "a", tmp_path / "b")
    with (tmp_path / "b").open("rb") as file:
        assert os.pread(file.fileno(), 6, 2**35 - 1) == b"\0data\0"
    assert (tmp_path / "b").stat().st_size == 2**36
    assert (tmp_path / "b").stat().st_blocks < 10_000


def test_sealed_memory_cannot_be_changed_by_opening_it_again(tmp_path):
    fill(tmp_path)
    fd = files.sealed_memory(tmp_path / "file")
    with open(f"/proc/self/fd/{fd}", "r+b", buffering=0) as again:
        assert again.read() == b"whole"
        with pytest.raises(PermissionError):
            os.pwrite(again.fileno(), b"x", 0)
    os.close(fd)


def test_a_reused_pid_is_not_signalled():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        real = ProcessId.of(bystander.pid)
        replace(real, started=real.started - 1).send(signal.SIGKILL)
    assert bystander.returncode == 0


def test_cgroup_v2_limits_are_written(tmp_path):
    mount, proc = tmp_path / "cgroup", tmp_path / "proc"
    (mount / "user.slice").mkdir(parents=True)
    (mount / "cgroup.procs").touch()
    (mount / "cgroup.controllers").write_text("cpu io memory pids")
    proc.mkdir()
    (proc / "cgroup").write_text("0::/user.slice\n")
    (proc / "mountinfo").write_text(f"1 1 0:1 / {mount} rw - cgroup2 cgroup2 rw\n")
    joins = cgroups.discover(proc).create("vm", cgroups.JailLimits(1.5, 4096, 7, 0))
    assert joins == [mount / "spacebox/vm/cgroup.procs"]
    written = {path.name: path.read_text() for path in joins[0].parent.iterdir()}
    assert written == {"cpu.max": "150000 100000", "memory.max": "4096", "pids.max": "7"}


def test_only_debians_own_archives_are_used_as_the_mirror():
    targets = """Debian|bookworm|main|http://example.com/debian/
Debian|bookworm|contrib|http://example.com/debian/
Debian|bookworm-security|main|http://example.com/security/
Other|bookworm|main|http://example.org/other/
"""
    assert sources_from(targets, "bookworm", "trixie") == [
        "deb http://example.com/debian/ trixie main",
        "deb http://example.com/security/ trixie-security main",
    ]
    assert sources_from("Ubuntu|noble|main|http://example.com/", "noble", "bookworm") == []


def test_a_mirrors_login_stays_out_of_the_guest():
    assert (
        without_login("deb https://me:pw@example.com/d x main")
        == "deb https://example.com/d x main"
    )


def test_the_jail_s_filter_lets_a_program_read_its_limits_but_not_raise_them():
    program = """
import ctypes, resource, struct
from spacebox.host.isolation import seccomp
code = ctypes.create_string_buffer(data := seccomp.compiled_filter())
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
prctl, no_new_privs, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
assert prctl(no_new_privs, 1, 0, 0, 0) == 0
assert prctl(set_seccomp, 2, struct.pack("HP", len(data) // 8, ctypes.addressof(code))) == 0
try:
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
except OSError:
    print(resource.getrlimit(resource.RLIMIT_FSIZE)[0])
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"1000\n"
