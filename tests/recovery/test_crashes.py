"""The server is killed at each step of an operation. Nothing is lost, and nothing is leaked."""

import itertools
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.support import WAIT, eventually

CRASHING = [sys.executable, str(Path(__file__).parent / "crashing.py")]
VERBS = ("create", "suspend", "wake", "fork", "delete")
KEEPER = 'echo unsynced > file; while read -r word; do all="$all$word"; echo $all; done'


def through_a_crash(home, step, method, route, **body):
    """The request's outcome, and whether the server died. The request is retried, as clients do."""
    headers, armed = WAIT | {"idempotency-key": str(uuid.uuid4())}, home.paths.home / "crash-at"
    armed.write_text(str(step))
    with home.http() as api, suppress(httpx.TransportError):
        api.request(method, route, headers=headers, **body)
    try:
        armed.unlink()
        crashed = False
    except FileNotFoundError:
        crashed = True
    home.kill()  # Either way, since that starts the count again.
    home.start(CRASHING)
    with home.http() as api:
        reply = api.request(method, route, headers=headers, **body).json()
    assert reply["operation"]["state"] == "succeeded", (step, reply)
    return reply, crashed


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("verb", "stride"),
    [
        *((verb, 7) for verb in ("create", "suspend")),
        *(pytest.param(verb, 1, marks=pytest.mark.slow) for verb in VERBS),
    ],
)
def test_a_kill_at_each_step(make_home, verb, stride):
    home = make_home().start(CRASHING)
    box = home.create()
    keeper = box.start(KEEPER, stdin=True)

    def check_alive(sandbox, expected):
        process = sandbox.process(keeper.id)
        process.write("x\n")
        text = ""
        for output in process:
            if (text := text + output.text).endswith(f"{expected}\n"):
                break
        assert (text.split()[-1], sandbox.files.read_text("file")) == (expected, "unsynced\n")

    for number, step in enumerate(itertools.count(stride // 2, stride), 1):
        route, made = f"/v1/sandboxes/{box.id}:{verb}", []
        if verb == "create":
            reply, crashed = through_a_crash(home, step, "POST", "/v1/sandboxes", json={})
            made = [home.connect(reply["sandbox_id"])]
            assert made[0].run("uname -n").stdout[-13:-1] == made[0].id[-12:]
        elif verb == "delete":
            _, crashed = through_a_crash(home, step, "DELETE", f"/v1/sandboxes/{home.create().id}")
        elif verb == "fork":
            reply, crashed = through_a_crash(home, step, "POST", route, json={"count": 1})
            made = [home.connect(each) for each in reply["sandbox_ids"]]
            check_alive(made[0], "x" * number)
        else:
            if verb == "wake":
                box.suspend()
            _, crashed = through_a_crash(home, step, "POST", route)
            assert box.refresh().state == {"suspend": "suspended", "wake": "running"}[verb]
            box.wake()
        assert {each.id for each in home.sandboxes()} == {each.id for each in (box, *made)}
        check_alive(box, "x" * number)
        for each in made:
            each.delete()
        assert [path.name for path in home.paths.sandboxes.iterdir()] == [box.id]
        assert list(home.paths.snapshots.iterdir()) == []
        eventually(lambda: home.jailed_programs() == 2)  # Its VMM, and the gateway.
        if not crashed:
            break
    assert number > 1
