"""What one guest does harms no other, nor the server. `box` is the neighbour."""

import time

import pytest

from spacebox import InvalidRequestError, NotRunningError
from tests.support import eventually

# Root can take the agent's own descriptor and speak in its place.
AS_THE_AGENT = """
import ctypes, os, sys, time
links = {int(n): os.readlink(f"/proc/1/fd/{n}") for n in os.listdir("/proc/1/fd")}
number = max(n for n, target in links.items() if "vport" in target or "socket" in target)
fd = ctypes.CDLL(None).syscall(438, os.pidfd_open(1), number, 0)  # pidfd_getfd
os.write(fd, bytes.fromhex(sys.argv[1]))
time.sleep(999)
"""


@pytest.fixture(autouse=True)
def _the_neighbour_is_unharmed(box):
    yield
    assert box.run("echo fine").stdout == "fine\n"


def failure_of(box):
    eventually(lambda: box.refresh().state == "failed")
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


def test_a_guest_has_no_network_and_no_view_of_its_neighbour(box, fresh):
    box.files.write("/tmp/private", "mine")
    assert fresh.run("ls /sys/class/net /tmp").stdout == "/sys/class/net:\nlo\n\n/tmp:\n"
    assert fresh.run("echo x > /dev/vda && sync /dev/vda", user="root").exit_code != 0


def test_a_fork_bomb(fresh):
    code = "import os\nwhile True:\n try: os.fork()\n except OSError: pass"
    bomb = fresh.start(["bash", "-c", "b() { b | b & }; b; sleep 999"])
    python_bomb = fresh.start(["python3", "-c", code])
    eventually(lambda: len(fresh.files.list("/proc")) > 200, 120)
    assert fresh.run("echo alive").stdout == "alive\n"
    for process in (bomb, python_bomb):
        process.kill()
        process.wait(capture=False)
    assert fresh.run("echo after").stdout == "after\n"


def test_hungry_workers_die_with_a_reason_and_the_next_command_works(fresh):
    worker = "head -c 64M /dev/zero | sort"
    result = fresh.run(f"for n in $(seq 64); do ({worker}; sleep 999) > /dev/null & done; wait")
    assert (result.exit_code, result.reason) == (137, "oom")
    assert fresh.run("exit 1").reason == "exited"


def test_a_full_disk(server):
    box = server.create(memory_mib=128, disk_mib=16)
    assert "No space left" in box.run("cat /dev/zero > /fill", user="root").stderr
    assert (server.paths.sandboxes / box.id / "disk").stat().st_size == 16 * 2**20
    assert len(box.run("head -c 5M /dev/zero").stdout_bytes) == 5 * 2**20
    with pytest.raises(InvalidRequestError, match="No space left"):
        box.files.write("more", bytes(2**22))
    box.files.remove("/fill", user="root")
    assert box.files.write("more", b"x" * 2**20) == 2**20

    # Room to gather this upload, but not to copy it into the hard-linked file.
    box.run("ln more twin").check()
    room = int(box.run("df --output=avail -B1 /").stdout.split()[1])
    with pytest.raises(InvalidRequestError, match="No space left"):
        box.files.write("more", bytes(room * 3 // 4))
    assert box.files.read_bytes("twin") == b"x" * 2**20


def test_a_guest_that_would_fill_the_hosts_disk_is_paused(make_home):
    home = make_home().start()
    writer, bystander = home.create(), home.create()
    home.kill()
    home.env["SPACEBOX_MIN_FREE_DISK_MIB"] = str(2**40)
    home.start()
    writer.start("dd if=/dev/zero of=fill bs=1M oflag=direct")
    eventually(lambda: writer.refresh().state == "paused")
    assert "host's disk was nearly full" in writer.info.failure_message
    assert bystander.run("echo fine > file; sync").exit_code == 0


def test_killing_every_process(fresh):
    sleeper = fresh.start(["sleep", "999"])
    fresh.run("kill -9 -1; for s in KILL TERM INT SEGV STOP; do kill -$s 1; done", user="root")
    assert sleeper.wait().exit_code == 137
    assert fresh.run("echo alive").stdout == "alive\n"


def test_deleting_the_system_leaves_the_agent_whole(fresh):
    fresh.run("rm -rf /usr/lib/python3* /usr/lib/*/libc.so* /etc", user="root")
    fresh.files.write("/still/works", "yes", user="root")
    assert fresh.files.read_text("/still/works", user="root") == "yes"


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
    flood = "for n in $(seq 150); do printf '<0>%0900d\\n' $n > /dev/kmsg; done"
    fresh.start(f"{flood}; echo b > /proc/sysrq-trigger", user="root")
    assert len(failure_of(fresh)) < 5000
    assert (server.paths.sandboxes / fresh.id / "console.log").stat().st_size == 64 * 1024


@pytest.mark.parametrize(
    ("sent", "why"), [(b"garbage" * 9, "not a frame"), (b"\xf5" + b"\xff" * 12, "a frame of more")]
)
def test_an_agent_that_sends_nonsense(fresh, sent, why):
    fresh.start(["python3", "-c", AS_THE_AGENT, sent.hex()], user="root")
    assert why in failure_of(fresh)


def test_an_agent_that_sends_nothing(make_home):
    box = make_home(agent_timeout_seconds=3).start().create()
    with pytest.raises(NotRunningError, match="did not answer"):
        box.run("sleep 0.2; echo 1 > /sys/fs/cgroup/agent/cgroup.freeze", user="root")
