"""What one guest does harms no other, nor the server. `box` is the neighbour."""

import pytest

from spacebox import InvalidRequestError, NotRunningError
from tests.support.home import eventually


@pytest.fixture(autouse=True)
def _the_neighbour_is_unharmed(box):
    yield
    assert box.run("echo fine").stdout == "fine\n"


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_agent_that_sends_nothing(make_home):
    box = make_home(agent_timeout_seconds=3).start().create()
    with pytest.raises(NotRunningError, match="did not answer"):
        box.run("sleep 0.2; echo 1 | tee /proc/1/fd/*/agent/cgroup.freeze", user="root")
