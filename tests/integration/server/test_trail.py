import json
import signal
from datetime import UTC, datetime

import pytest

from spacebox.api.e2b.envd.connect import STREAM, frame
from tests.integration.api.tenants import ADMIN
from tests.integration.server.reading import AUDIT, actions, trail
from tests.support.home import WAIT, eventually


def test_it_says_which_key_did_what_through_both_apis(server, tenant):
    def new_key():
        made = tenant.call("POST", f"{ADMIN}/keys", {})
        return made["id"], server.http(made["secret"])

    def run_with(token):
        headers = {"e2b-sandbox-id": box, "x-access-token": token, "content-type": STREAM}
        body = frame({"process": {"cmd": "true"}})
        first.post("/process.Process/Start", content=body, headers=headers).raise_for_status()

    (first_id, first), (second_id, second) = new_key(), new_key()
    body = {"templateID": "seed", "allow_internet_access": False}
    made = first.post("/sandboxes", json=body).json()
    box, token = made["sandboxID"], made["envdAccessToken"]  # The trail is found by the long id.
    run_with(token)
    for _ in range(2):
        once = {"idempotency-key": "once", "x-request-id": "asked"}
        ran = second.post(f"/v1/sandboxes/{box}/commands", json={"command": ["true"]}, headers=once)
    second.put(f"/sandboxes/{box}/network", json={"allow_internet_access": False})
    second.post(f"/v1/sandboxes/{box}/ports/80/open", json={"protocol": "http"})
    for _ in range(2):
        second.get(f"/sandboxes/{box}")
    run_with(token)
    second.post(f"/sandboxes/{box}/timeout", json={"timeout": 600})
    first.delete(f"/v1/sandboxes/{box}", headers=WAIT)

    events = trail(tenant.api, sandbox_id=box)
    assert [(each["action"], each["actor"], each["key_id"]) for each in events] == [
        ("sandbox.create", "key", first_id),
        ("policy.set", "key", first_id),
        ("token.issue", "key", first_id),
        ("command.run", "sandbox_token", first_id),
        ("command.run", "key", second_id),
        ("sandbox.update", "key", second_id),
        ("policy.set", "key", second_id),
        ("port.open", "key", second_id),
        ("token.issue", "key", second_id),
        ("command.run", "sandbox_token", first_id),
        ("sandbox.update", "key", second_id),
        ("lifetime.set", "key", second_id),
        ("sandbox.delete", "key", first_id),
    ]
    assert (events[4]["request_id"], events[4]["target"] in ran.text) == ("asked", True)
    assert events[6]["details"]["default_action"] == "deny"


@pytest.mark.in_memory
def test_what_happens_unasked_is_the_server_s(server, api):
    box = server.create()
    server.jail(box.id).program.send(signal.SIGKILL)
    eventually(lambda: trail(api, sandbox_id=box.id, action="sandbox.found"))
    api.post(f"/v1/sandboxes/{box.id}:pause", headers=WAIT)
    box.delete()
    body = {"ephemeral": True}
    unheld = api.post("/v1/sandboxes", json=body, headers=WAIT).json()["sandbox_id"]
    eventually(lambda: trail(api, sandbox_id=unheld, action="sandbox.delete"))
    unasked = [e for each in (box.id, unheld) for e in trail(api, sandbox_id=each, actor="server")]
    assert [(e["action"], e["key_id"], e["request_id"], e["details"]) for e in unasked] == [
        ("sandbox.found", None, None, {"state": "failed"}),
        ("operation.fail", None, None, {"code": "conflict"}),
        ("sandbox.delete", None, None, {}),
    ]


@pytest.mark.in_memory
def test_administration_is_recorded_for_the_organization_that_it_changes(api, tenant):
    own = tenant.call("GET", f"{ADMIN}/keys")["data"][0]["id"]
    tenant.limit(sandboxes=5)
    for _ in range(2):
        tenant.call("DELETE", f"{ADMIN}/keys/{tenant.key_id}")
    credential = f"/v1/credential-references/{tenant.credential_id}"
    tenant.call("PUT", credential, {"value": "another-secret"})
    tenant.call("DELETE", credential)
    tenant.call("POST", f"/secrets/{tenant.selector}", {"value": "another-secret"})
    tenant.call("DELETE", f"/secrets/{tenant.selector}")
    tenant.call("PUT", f"{ADMIN}/templates/{tenant.name}", {"description": "changed"})
    tenant.call("DELETE", f"{ADMIN}/templates/{tenant.name}")
    api.delete(f"{ADMIN}/warm-pools/{tenant.pool_id}")

    events = trail(tenant.api)
    assert actions(events) == [
        *("organization.create", "key.create", "organization.set_limits"),
        *("key.create", "key.revoke"),
        *("credential.create", "credential.rotate", "credential.delete"),
        *("credential.create", "credential.name", "credential.rotate", "credential.delete"),
        *("template.create", "template.update", "template.delete"),
    ]
    by_operator = [each["key_id"] not in (own, None) for each in events]
    assert by_operator == [True] * 3 + [False] * 12
    assert actions(trail(api, target=tenant.pool_id)) == ["pool.put", "pool.delete"]
    assert trail(api, f"{tenant.url}/audit") == events
    assert trail(api, target=tenant.credential_id) == []
    assert trail(tenant.api, target=tenant.pool_id) == []


@pytest.mark.in_memory
def test_filters_and_pages(api, box, tenant):
    keys = [tenant.call("POST", f"{ADMIN}/keys", {})["id"] for _ in range(5)]
    everything = trail(tenant.api)
    assert trail(tenant.api, limit=2) == everything
    assert [each["target"] for each in trail(tenant.api, action="key", limit=1)][1:] == keys
    assert trail(tenant.api, action="ke") == trail(tenant.api, action="%") == []
    assert trail(tenant.api, key_id=everything[-1]["key_id"]) == everything[2:]
    assert trail(tenant.api, sandbox_id=box.id) == []
    for when, since in ((datetime.now(UTC), []), (datetime(1, 1, 2, tzinfo=UTC), everything)):
        assert trail(tenant.api, since=when.isoformat()) == since
        assert trail(tenant.api, until=when.isoformat()) == everything[len(since) :]
    cursor = api.get(AUDIT, params={"limit": 1}).json()["next_cursor"]
    for bad in ("sandbox=x", "actor=x", "since=x", "target=%00", "limit=-1", f"cursor={cursor}"):
        assert tenant.api.get(f"{AUDIT}?{bad}").status_code == 400, bad


def test_the_cli(server, box):
    server.cli("keys", "create", "for-the-trail")
    [made] = json.loads(server.cli("audit", "--since", "1h", "--limit", "1", "--json").stdout)
    assert (made["actor"], made["details"]["name"]) == ("host", "for-the-trail")
    table = server.cli("audit", "--sandbox", box.id, "--action", "sandbox.create", "--limit", "0")
    [_, row] = table.stdout.decode().splitlines()
    assert (box.id in row, "template=seed" in row, table.stderr) == (True, True, b"")
    assert b"is no time" in server.cli("audit", "--since", "1-2", check=False).stderr


@pytest.mark.slow
def test_code_runs_are_recorded_without_their_code(server, api):
    box = server.create(template="code-interpreter")
    box.run_code("'canary-in-code'")
    token = api.get(f"/sandboxes/{box.id}").json()["envdAccessToken"]
    headers = {"e2b-sandbox-id": box.id, "x-access-token": token}
    api.post("/execute", json={"code": "'canary-in-code'"}, headers=headers).raise_for_status()
    ours, theirs = trail(api, sandbox_id=box.id, action="code.run")
    assert (ours["actor"], theirs["actor"]) == ("key", "sandbox_token")
    assert ours["key_id"] == theirs["key_id"] is not None
    assert "canary-in-code" not in json.dumps(trail(api)) + server.log
