"""What other tests rely on the in-memory runtime for, beyond the lifecycle contract."""

import signal

import pytest

from spacebox import SpaceboxError
from tests.support.home import act, eventually

pytestmark = pytest.mark.in_memory


def test_no_command_reaches_the_host(box, tmp_path):
    (private := tmp_path / "private").write_text("the host's")
    box.run(f"mkdir -p {tmp_path}; echo made > {tmp_path}/made; rm {private}").check()
    assert box.run(["cat", str(private)]).exit_code == 1
    assert box.files.read_text(f"{tmp_path}/made") == "made\n"
    assert list(tmp_path.iterdir()) == [private]


@pytest.mark.parametrize("script", ["python3 -V", "echo a | cat", "sleep 9 &", "if :; then :; fi"])
def test_a_script_that_is_not_modelled_fails_and_says_so(box, script):
    result = box.run(f"{script}\necho went on")
    assert (result.exit_code, result.stdout) == (127, "")
    assert "does not model" in result.stderr


def test_a_request_that_is_not_modelled_is_refused(box, tmp_path):
    with pytest.raises(SpaceboxError, match="does not model"):
        box.files.download("/etc", tmp_path / "etc")


def test_a_timeout_ends_a_command(box):
    result = box.run("echo before; sleep 99", timeout=0.05)
    assert (result.stdout, result.reason) == ("before\n", "timeout")


def test_memory_and_processes_go_through_a_suspend_a_fork_and_down(make_home):
    home = make_home().start()
    box = home.create()
    process = box.start("read first; read second; echo $first $second", stdin=True)
    process.write("saved\n")
    box.files.write("/dev/shm/memory", "kept")
    (clone,) = box.fork(1)
    home.cli("down")
    home.start()
    for each in (box, clone):
        each.wake()
        each.process(process.id).write(f"{each.id}\n")
        assert each.process(process.id).wait().stdout == f"saved {each.id}\n"
        assert each.files.read_text("/dev/shm/memory") == "kept"


def test_a_killed_guest_keeps_only_what_it_had_synced(server, api, fresh):
    fresh.run("touch synced /dev/shm/memory; sync; touch unsynced").check()
    server.jail(fresh.id).program.send(signal.SIGKILL)
    eventually(lambda: fresh.refresh().state == "failed")
    assert act(api, fresh, "start")["state"] == "succeeded"
    assert fresh.run("ls; ls /dev/shm").stdout == "synced\n"
