"""An operation's outcome is the true one, whatever has happened meanwhile."""

import signal

import pytest

from spacebox import ConflictError, InvalidRequestError, Sandbox
from tests.support.home import WAIT, act, eventually


def test_a_start_at_the_moment_that_its_vm_dies_boots_it_again(server, api, fresh):
    fresh.files.write("kept", "on disk")
    vmm, route = server.jail(fresh.id).program, f"/v1/sandboxes/{fresh.id}"
    assert act(api, fresh, "start")["result"]["controller_response"]["already_completed"]
    # Stopped first, so that the server can't know of the death before it has the request.
    vmm.send(signal.SIGSTOP)
    operation = f"/v1/operations/{api.post(f'{route}:start').json()['operation_id']}"
    eventually(lambda: api.get(operation).json()["started_at"])
    vmm.send(signal.SIGKILL)
    result = api.get(operation, headers=WAIT).json()["result"]
    assert (result["state"], result["controller_response"]["already_completed"]) == (
        "running",
        False,
    )
    assert fresh.run("cat kept").stdout == "on disk"

    server.jail(fresh.id).program.send(signal.SIGKILL)
    with pytest.raises(ConflictError, match="cannot wake a sandbox that is failed") as refusal:
        fresh.wake()
    assert refusal.value.details == {"state": "failed"}


def test_a_create_is_replayed_after_its_snapshot_is_deleted(server, api, fresh):
    snapshot = fresh.checkpoint()
    request = {"json": {"snapshot_id": snapshot.id}, "headers": WAIT | {"idempotency-key": "one"}}
    first = api.post("/v1/sandboxes", **request).json()
    Sandbox.delete_snapshot(snapshot, url=server.url, token=server.token)
    again = api.post("/v1/sandboxes", **request)
    assert again.status_code == 202
    assert again.json()["operation"] == first["operation"]
    assert again.json()["sandbox"]["state"] == "running"


def test_a_template_beside_a_snapshot_is_refused(server, fresh):
    snapshot = fresh.checkpoint().id
    with pytest.raises(InvalidRequestError, match="a snapshot has its own template"):
        server.create(template="seed", snapshot=snapshot)
    refused = server.cli("create", "--template", "base", "--snapshot", snapshot, check=False)
    assert refused.returncode
    assert b"a snapshot has its own template" in refused.stderr
    assert len(server.sandboxes()) == 2
