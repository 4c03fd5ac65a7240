"""Names in place of ids, filters, and commands in the background."""

import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from spacebox import ConflictError, InvalidRequestError, NotFoundError, Sandbox
from tests.support.home import WAIT, detail, eventually


@pytest.fixture
def on(server):
    return lambda method: partial(method, url=server.url, token=server.token)


def test_callers_at_once_get_one_sandbox_and_its_name_finds_it(server, api, on):
    get = partial(on(Sandbox.get_or_create), "my box:1", env={"A": "first"})
    with ThreadPoolExecutor(4) as threads:
        boxes = [each.result() for each in [threads.submit(get) for _ in range(4)]]
    assert len({box.id for box in boxes}) == 1
    with get():
        server.cli("suspend", "my box:1")
    again = get(env={"A": "second"})
    assert (again.id, again.run("echo $A").stdout) == (boxes[0].id, "first\n")
    trail = api.get("/admin/api/v1/audit", params={"sandbox_id": "my box:1"}).json()["data"]
    assert {event["sandbox_id"] for event in trail} == {again.id}

    twin = server.create(name="my box:1")
    for call in (get, partial(server.connect, "my box:1")):
        with pytest.raises(ConflictError, match=twin.id):
            call()
    api.delete(f"/v1/sandboxes/{again.id}")  # Not waited for: its name is free at once.
    assert api.delete("/v1/sandboxes/my box:1", headers=WAIT).json()["sandbox_id"] == twin.id
    with pytest.raises(NotFoundError):
        server.connect("my box:1")
    with pytest.raises(InvalidRequestError, match="look like an id"):
        on(Sandbox.get_or_create)(twin.id)


def test_listing_and_deleting_by_metadata_and_state(server, api, on):
    one, two, other = (server.create(metadata={"job": n, "done": True}) for n in (7, 7, 8))
    two.suspend()
    listed = on(Sandbox.list)
    assert [each.id for each in listed(metadata={"job": 7, "done": True})] == [two.id, one.id]
    assert [each.id for each in listed(metadata={"job": 7}, state="running")] == [one.id]
    for query, field in [({}, "all"), ({"metadata": "job=7", "sate": "paused"}, "sate")]:
        assert detail(api.delete("/v1/sandboxes", params=query), "field") == field

    removed = server.cli("rm", "--metadata", "job=7", "--state", "suspended")
    assert removed.stdout.decode().split() == [two.id]
    page = api.delete("/v1/sandboxes?metadata=done=true&limit=1", headers=WAIT).json()
    assert [each["sandbox_id"] for each in page["data"]] == [other.id]
    assert page["next_cursor"]
    assert on(Sandbox.delete_matching)(metadata={"done": True}) == [one.id]
    assert [each.id for each in listed()] == [server.resident.id]


def test_a_background_command_is_seen_and_followed_days_later(server):
    box = server.create(name="worker")
    ended = box.start("echo early; echo oops >&2; exit 3")
    waits = "echo one; while [ ! -e go ]; do sleep 0.1; done; echo two"
    running = server.cli("exec", "-d", "worker", "sh", "-c", waits).stdout.decode().strip()
    ended.wait()
    # The agent tidies up a second after a command's end, by a clock that is now three days on.
    box.run(["date", "-s", f"@{time.time() + 3 * 86400:.0f}"], user="root").check()
    box.run("sleep 1.5")

    assert running in server.cli("ps").stdout.decode()
    rows = json.loads(server.cli("ps", "worker", "-a", "--json").stdout)
    assert [(row["id"], row["exit_code"]) for row in rows[:2]] == [(ended.id, 3), (running, None)]
    box.suspend()
    said = server.cli("logs", "worker", ended.id)
    assert (said.stdout, said.stderr.splitlines()[1:]) == (b"early\n", [b"oops"])
    assert server.cli("logs", "worker").stdout == b"one\n"

    with server.spawn("logs", "-f", "worker", stderr=subprocess.DEVNULL) as interrupted:
        assert interrupted.stdout.readline() == b"one\n"
        interrupted.send_signal(signal.SIGINT)
    with server.spawn("logs", "-f", "worker") as follower:
        assert follower.stdout.readline() == b"one\n"
        box.files.write("go", "")
        assert (follower.stdout.read(), follower.wait()) == (b"two\n", 0)
    eventually(lambda: not box.processes())
