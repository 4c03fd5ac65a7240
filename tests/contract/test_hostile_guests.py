"""Clones, and guests that crash or misbehave."""

import os
import signal
import time

import pytest

from spacebox import NotRunningError
from tests.support.home import eventually

# Root can take the agent's own descriptor and speak in its place.
AS_THE_AGENT = """
import ctypes, os, sys, time
links = {int(n): os.readlink(f"/proc/1/fd/{n}") for n in os.listdir("/proc/1/fd")}
number = max(n for n, target in links.items() if "vport" in target or "socket" in target)
fd = ctypes.CDLL(None).syscall(438, os.pidfd_open(1), number, 0)  # pidfd_getfd
os.write(fd, bytes.fromhex(sys.argv[1]))
time.sleep(999)
"""


def failure_of(box):
    eventually(lambda: box.refresh().state == "failed", 280)
    return box.info.failure_message


def test_clones_differ_in_randomness_and_identity_and_know_the_time(server):
    script = "od -An -N16 -tx8 /dev/urandom; cat /proc/sys/kernel/random/boot_id /etc/machine-id"
    seen = []
    for _ in range(8):
        with server.create() as clone:
            before = time.time()
            now, *facts = clone.run(f"date +%s.%N; {script} /etc/hostname").stdout.splitlines()
            assert before - 1 < float(now) < time.time() + 1
            assert clone.info.boot_mode == "snapshot"
            seen += facts
    assert len(set(seen)) == 8 * 4


def test_the_clock_is_set_again_after_a_pause(fresh):
    fresh.run(["date", "-s", "2001-01-01"], user="root").check()
    fresh.pause()
    fresh.wake()
    before = time.time()
    assert before - 1 < float(fresh.run("date +%s.%N").stdout) < time.time() + 1


def test_a_guest_has_no_view_of_its_neighbour(box, fresh):
    box.files.write("/tmp/private", "mine")
    assert fresh.run("ls /tmp").stdout == ""
    assert fresh.run("echo x > /dev/vda && sync /dev/vda", user="root").exit_code != 0


def test_a_kernel_panic_is_reported_with_the_console(server, api, fresh):
    fresh.run("echo kept > file; sync").check()
    with pytest.raises(NotRunningError, match="Kernel panic"):
        fresh.run(r"printf '<0>\033[2J\n' > /dev/kmsg; echo c > /proc/sysrq-trigger", user="root")
    assert "sysrq triggered crash" in failure_of(fresh)
    assert "\x1b" not in fresh.info.failure_message
    assert server.jail(fresh.id) is None
    api.post(f"/v1/sandboxes/{fresh.id}:start", headers={"prefer": "wait=120"})
    assert fresh.files.read_text("file") == "kept\n"


def test_a_flooded_console_is_kept_within_bounds(server, fresh):
    flood = "for n in $(seq 75); do printf '<0>%0900d\\n' $n > /dev/kmsg; done"
    fresh.start(f"{flood}; echo b > /proc/sysrq-trigger", user="root")
    assert len(failure_of(fresh)) < 5000
    assert (server.paths.sandboxes / fresh.id / "console.log").stat().st_size == 64 * 1024


@pytest.mark.parametrize(
    ("sent", "why"),
    [(b"garbage" * 9, "not a frame"), (b"\xf5" + b"\xff" * 12, "a frame of more")],
    ids=["garbage", "huge"],
)
def test_an_agent_that_sends_nonsense(fresh, sent, why):
    fresh.start(["python3", "-c", AS_THE_AGENT, sent.hex()], user="root")
    assert why in failure_of(fresh)


def test_a_vmm_that_is_killed_fails_its_sandbox_alone(server, box, fresh):
    server.jail(fresh.id).program.send(signal.SIGKILL)
    assert "ended unexpectedly" in failure_of(fresh)
    assert box.run("true").exit_code == 0


@pytest.mark.slow
def test_what_the_files_api_acknowledged_outlasts_a_killed_vmm(server, tmp_path):
    (tmp_path / "inside").write_text("unpacked")
    changes = {
        "replaced": lambda files: files.write("file", "new"),
        "appended": lambda files: files.write("file", "er", append=True),
        "unpacked": lambda files: files.upload(tmp_path, "folder"),
        "renamed": lambda files: files.rename("file", "moved"),
        "removed": lambda files: files.remove("file"),
    }
    look = "grep -r . file moved folder"
    for name, change in changes.items():  # One each, or a later sync would cover an earlier gap.
        with server.create() as box:
            box.run("printf old > file; sync").check()
            change(box.files)
            expected = box.run(look).stdout
            server.jail(box.id).program.send(signal.SIGKILL)
            failure_of(box)
            box.boot()
            assert box.run(look).stdout == expected != "file:old\n", name


@pytest.mark.slow
def test_a_guest_that_powers_off_is_noticed_unasked(make_home):
    # Short, to be noticed soon, but not so short that a slow host's create runs into it.
    patience = max(15, int(os.environ.get("SPACEBOX_AGENT_TIMEOUT_SECONDS", "0")) // 2)
    box = make_home(agent_timeout_seconds=patience).start().create()
    box.start("sleep 1; echo o > /proc/sysrq-trigger", user="root")
    assert "Power" in failure_of(box)
