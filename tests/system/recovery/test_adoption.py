"""VMs outlive their server."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.home import WAIT, eventually


@pytest.fixture
def home(make_home):
    return make_home().start()


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_stream_carries_on_across_a_restart(home, number):
    box = home.create()
    vmm = home.jail(box.id).program
    process = box.start("seq 400000; read _; seq 400001 500000; exit 6", stdin=True)
    outputs = iter(process)
    text = next(outputs).text
    home.kill(number)
    home.start()
    process.write("\n")
    text += "".join(output.text for output in outputs)
    assert text == "".join(f"{n}\n" for n in range(1, 500_001))
    assert process.wait().exit_code == 6
    assert home.jail(box.id).program == vmm


@pytest.mark.slow
def test_a_kill_in_the_middle_of_an_upload(home):
    box = home.create()
    data = os.urandom(40 * 2**20)
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(box.files.write, "dir/file", data)
        box.files.mkdir("dir")
        eventually(lambda: any(entry.size_bytes for entry in box.files.list("dir")))
        home.kill()
        home.start()
        assert upload.result() == len(data)
    assert [entry.name for entry in box.files.list("dir")] == ["file"]
    assert box.files.read_bytes("dir/file") == data


def test_each_vm_is_found_as_it_was_left_or_as_it_ended(home):
    paused, killed, rebooted = home.create(), home.create(), home.create()
    waiting = paused.start(["cat"], stdin=b"still here")
    waiting.wait()
    paused.pause()
    home.kill()
    home.jail(killed.id).program.send(signal.SIGKILL)
    home.jail(rebooted.id).program.send(signal.SIGKILL)
    record = home.paths.sandboxes / rebooted.id / "jail.json"
    jail = json.loads(record.read_text())
    jail["monitor"]["boot"] = jail["console"]["boot"] = "an earlier boot"
    record.write_text(json.dumps(jail))
    home.start()
    assert [b.refresh().state for b in (paused, killed, rebooted)] == [
        "paused",
        "failed",
        "stopped",
    ]
    assert "no server was running" in killed.info.failure_message
    paused.wake()
    assert paused.process(waiting.id).wait().stdout == "still here"


@pytest.mark.parametrize("sign", ["", "jail.json", "sandbox.json"])
def test_an_acknowledged_create_finishes_after_a_kill(home, sign):
    with home.http() as api:
        accepted = api.post("/v1/sandboxes", json={}).json()
    reached = home.paths.sandboxes / accepted["sandbox_id"] / sign
    while not reached.exists():  # No pause: the moment lasts milliseconds.
        assert home.process.poll() is None
    home.kill()
    abandoned = home.jail(accepted["sandbox_id"])
    home.start()
    with home.http() as api:
        operation = api.get(f"/v1/operations/{accepted['operation_id']}", headers=WAIT).json()
    assert operation["state"] == "succeeded"
    assert home.connect(accepted["sandbox_id"]).run("echo hi").stdout == "hi\n"
    if abandoned not in (None, home.jail(accepted["sandbox_id"])):
        eventually(lambda: not abandoned.monitor.exists())


def test_down_stops_the_vms_of_a_killed_server(home):
    vmm = home.jail(home.create().id).program
    home.kill()
    home.cli("down")
    eventually(lambda: not vmm.exists())
