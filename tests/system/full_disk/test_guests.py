"""Real guests on a disk that is nearly full, or full."""

import pytest

from spacebox import CapacityError, NotRunningError
from tests.support.home import eventually
from tests.system.full_disk.small_disk import MARGIN_MIB, HomeOnDisk, mounted, serving

NO_ROOM = "no room for .* must stay free"
NO_ERRORS = "! dmesg | grep -iE 'I/O error|EXT4-fs error|remounting' && touch /still-writable"


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    with mounted(tmp_path_factory.mktemp("small"), 1200) as disk:
        yield from serving(HomeOnDisk(disk))


@pytest.fixture
def home(shared_home):
    yield shared_home
    shared_home.disk.empty()
    shared_home.delete_all_and_check()


def becomes(box, state):
    eventually(lambda: box.refresh().state == state)


def test_memory_that_does_not_fit_is_not_saved_and_nobody_is_harmed(home):
    big, neighbour = home.create(), home.create()
    process = big.start(["cat"], stdin=True)
    big.run("yes | head -c 100M > /dev/shm/memory; sync").check()
    home.disk.leave(MARGIN_MIB + 40)
    with home.disk.never_below(MARGIN_MIB):
        for attempt in (big.suspend, big.checkpoint, big.fork):
            with pytest.raises(CapacityError, match=NO_ROOM):
                attempt()
            assert [each.state for each in home.sandboxes()] == ["running", "running"]
        neighbour.run(f"sync; {NO_ERRORS}", user="root").check()
        neighbour.delete()

    # Its pages fit now, and the base that a fork merges them into does not.
    home.disk.leave(MARGIN_MIB + 170)
    with home.disk.never_below(MARGIN_MIB), pytest.raises(CapacityError, match=NO_ROOM):
        big.fork()

    home.disk.leave(MARGIN_MIB + 40)
    big.start("while sleep 0.2; do date +%N > tick; sync; done")
    refused = home.cli("down", check=False)
    assert (refused.returncode, b"no room for" in refused.stderr) == (1, True)
    writes = set()  # It runs on with no server, and its commands are not left frozen.
    disk = home.paths.sandboxes / big.id / "disk"
    eventually(lambda: writes.add(disk.stat().st_mtime_ns // 10**9) or len(writes) > 2)
    # Rather than lose the memory, this may use most of the margin.
    home.disk.leave(MARGIN_MIB + 80)
    home.cli("down", "--force")
    home.disk.leave(0)
    home.start()  # And a new gateway.
    home.disk.empty()
    big.wake()
    process.write("still here")
    process.close_stdin()
    assert process.wait().stdout == "still here"


def test_a_guest_that_keeps_writing_is_paused_until_there_is_room(home):
    writer, bystander = home.create(idle_timeout=600), home.create()
    home.disk.leave(MARGIN_MIB - 1)
    process = writer.start("dd if=/dev/zero of=fill bs=1M count=100 oflag=direct")
    becomes(writer, "paused")
    assert "host's disk was nearly full" in writer.info.failure_message
    with pytest.raises(NotRunningError, match="nearly full"):  # Despite its wake policy.
        writer.run("true")
    assert bystander.run("echo fine > file; sync").exit_code == 0
    home.disk.empty()
    becomes(writer, "running")
    assert writer.info.failure_message is None
    assert process.wait().exit_code == 0


def test_no_write_fails_when_another_program_fills_the_disk(home):
    writer, doomed = home.create(), home.create()
    script = "read _; seq 500000 > file && sync file && seq 500000 | cmp - file"
    process = writer.start(script, stdin=True)
    runtime = writer.info.runtime
    doomed.run("seq 100000 > not-yet-written").check()
    home.disk.leave(0)
    if runtime == "qemu":  # Any other is paused before it writes.
        process.write("go\n")
    becomes(writer, "paused")
    assert "host's disk was nearly full" in writer.info.failure_message
    for attempt in (writer.wake, writer.stop, writer.suspend, doomed.stop):
        with pytest.raises(CapacityError, match="no room"):
            attempt()
    assert [each.state for each in home.sandboxes()] == ["paused", "paused"]

    home.cli("down", check=False)  # It ends the server, and can suspend nothing.
    home.disk.leave(0)
    home.start()
    assert home.readiness().status_code == 503
    assert "host's disk was nearly full" in writer.refresh().failure_message
    doomed.delete()
    assert not (home.paths.sandboxes / doomed.id).exists()

    home.disk.empty()
    becomes(writer, "running")
    if runtime != "qemu":
        process.write("go\n")
    assert process.wait().exit_code == 0
    writer.run(NO_ERRORS, user="root").check()
    assert home.readiness().status_code == 200


@pytest.mark.slow
def test_a_build_that_would_fill_the_disk_fails(home, tmp_path):
    step = "RUN dd if=/dev/zero of=/home/user/large bs=1M count=500 conv=fsync"
    (tmp_path / "Dockerfile").write_text(f"FROM seed\n{step}\n")
    home.disk.leave(MARGIN_MIB + 100)
    with home.disk.never_below(MARGIN_MIB // 2):
        failed = home.cli(
            "template", "build", "large", "-f", tmp_path / "Dockerfile", tmp_path, check=False
        )
    assert failed.returncode == 1
    assert "no room for the build" in failed.stderr.decode()
    assert list(home.paths.builds.iterdir()) == []
