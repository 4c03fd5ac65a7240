import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from spacebox import CapacityError, FailedPreconditionError, NotFoundError, NotRunningError
from tests.support.home import EVENTS, WAIT, act, detail, events, eventually

UUID7 = r"[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"


def test_a_create_as_a_space_client_makes_it(api):
    body = {"template": "seed", "runtime": "fc", "name": "n", "metadata": {"a": 1, "b": True}}
    body |= {"env": {"SECRET": "s"}, "resources": {"vcpu": 1}, "unknown_field": 1}
    response = api.post("/v1/sandboxes", json=body, headers={"idempotency-key": "space"})
    assert response.status_code == 202
    accepted = response.json()
    assert set(accepted) == {"operation_id", "sandbox_id"}
    assert re.fullmatch(f"sbx_{UUID7}", accepted["sandbox_id"])

    path = f"/v1/operations/{accepted['operation_id']}"
    eventually(lambda: api.get(path).json()["state"] == "succeeded")
    operation = api.get(path).json()
    assert (operation["kind"], operation["terminal_error"]) == ("create_sandbox", None)
    assert operation["result"] == {
        "type": "sandbox",
        "sandbox_id": accepted["sandbox_id"],
        "state": "running",
        "action": None,
        "controller_response": None,
    }

    sandbox = api.get(f"/api/v1/sandboxes/{accepted['sandbox_id']}").json()
    assert sandbox["resources"] == {"vcpu": 1, "memory_mib": None, "disk_mib": None}
    assert (sandbox["state"], sandbox["boot_mode"]) == ("running", "snapshot")
    assert sandbox["metadata"] == {"a": 1, "b": True}
    assert sandbox["conditions"][0]["status"] == "true"
    assert "SECRET" not in str(sandbox)


@pytest.mark.in_memory
def test_operation_events_as_a_stream_and_as_pages(api):
    path = f"/v1/operations/{api.post('/v1/sandboxes', json={}).json()['operation_id']}/events"
    with api.stream("GET", path, headers=EVENTS) as response:
        seen = [(event["_id"], event["event_type"]) for event in events(response)]
    assert seen == [(1, "operation.created"), (2, "operation.claimed"), (3, "operation.completed")]
    with api.stream("GET", path, headers=EVENTS | {"last-event-id": "2"}) as response:
        assert [event["_id"] for event in events(response)] == [3]
    first = api.get(path, params={"limit": 2}).json()
    second = api.get(path, params={"cursor": first["next_cursor"]}).json()
    assert [event["sequence"] for event in first["data"] + second["data"]] == [1, 2, 3]
    assert second["next_cursor"] is None


@pytest.mark.in_memory
def test_one_key_makes_one_sandbox_even_concurrently_and_after_deletion(server, api):
    def create(name="same"):
        return api.post("/v1/sandboxes", json={"name": name}, headers={"idempotency-key": "k"})

    with ThreadPoolExecutor(8) as pool:
        (sandbox_id,) = {r.json()["sandbox_id"] for r in pool.map(create, ["same"] * 8)}
    assert [info.id for info in server.sandboxes() if info.name == "same"] == [sandbox_id]
    assert (create("other").status_code, create("other").json()["code"]) == (
        409,
        "idempotency_conflict",
    )
    api.delete(f"/v1/sandboxes/{sandbox_id}", headers=WAIT)
    assert create().json()["sandbox_id"] == sandbox_id
    assert api.get(f"/v1/sandboxes/{sandbox_id}").status_code == 404


@pytest.mark.in_memory
def test_pages_run_newest_first(server, api, box):
    made = [server.create().id for _ in range(2)]
    page, seen = {"next_cursor": ""}, []
    while page["next_cursor"] is not None:
        cursor = page["next_cursor"]
        page = api.get("/v1/sandboxes", params={"limit": 1, "cursor": cursor}).json()
        seen += [sandbox["id"] for sandbox in page["data"]]
    assert seen == [*reversed(made), box.id]
    assert re.fullmatch(r"pc1_[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+", cursor)
    assert detail(api.get("/v1/templates", params={"cursor": cursor}), "field") == "cursor"


def test_a_paused_sandbox_refuses_work_and_says_how_to_wake_it(api, fresh):
    assert not act(api, fresh, "pause")["result"]["controller_response"]["already_completed"]
    assert act(api, fresh, "pause")["result"]["controller_response"]["already_completed"]
    response = api.post(f"/v1/sandboxes/{fresh.id}/commands", json={"command": ["true"]})
    assert response.status_code == 409
    assert response.json()["details"] == [
        {"key": "reason", "value": "sandbox_not_running"},
        {"key": "state", "value": "paused"},
        {"key": "wake", "value": f"POST /v1/sandboxes/{fresh.id}:wake"},
    ]
    with pytest.raises(NotRunningError):
        fresh.files.stat("/")
    assert act(api, fresh, "wake")["result"]["state"] == "running"
    assert fresh.run("echo back").stdout == "back\n"


def test_operations_run_in_the_order_they_were_accepted(api, fresh):
    verbs = ["pause", "wake"] * 100
    ids = [api.post(f"/v1/sandboxes/{fresh.id}:{verb}").json()["operation_id"] for verb in verbs]
    results = [api.get(f"/v1/operations/{each}", headers=WAIT).json()["result"] for each in ids]
    assert [result["state"] for result in results] == ["paused", "running"] * 100
    assert fresh.run("true").exit_code == 0


def test_a_delete_is_accepted_while_the_create_is_under_way(api):
    sandbox_id = api.post("/v1/sandboxes", json={}).json()["sandbox_id"]
    accepted = api.delete(f"/v1/sandboxes/{sandbox_id}", headers=WAIT).json()
    assert accepted["operation"]["result"]["state"] == "deleted"


def test_a_command_waits_for_a_sandbox_that_is_coming_up(server, api):
    sandbox_id = api.post("/v1/sandboxes", json={}).json()["sandbox_id"]
    assert server.connect(sandbox_id).run("echo early").stdout == "early\n"


def test_an_unknown_template_fails_its_operation(server, api):
    accepted = api.post("/v1/sandboxes", json={"template": "nope"}, headers=WAIT).json()
    assert accepted["operation"]["terminal_error_code"] == "not_found"
    assert accepted["sandbox"]["state"] == "failed"
    with pytest.raises(NotFoundError, match="no template nope"):
        server.create(template="nope")
    with pytest.raises(FailedPreconditionError, match="no such release"):
        server.create(template="seed:v9")


def test_a_template_can_be_pinned_by_digest(server, api):
    (seed,) = (t for t in api.get("/v1/templates").json()["data"] if t["name"] == "seed")
    assert seed == api.get("/v1/templates/seed").json()
    (variant,) = seed["variants"]
    assert variant["has_base_snapshot"]
    assert server.create(template=f"seed@{variant['content_hash'][:19]}").info.state == "running"


def test_the_smallest_sandbox_works(server):
    box = server.create(memory_mib=128, disk_mib=16)
    assert box.run(["python3", "-c", "print(6 * 7)"]).stdout == "42\n"
    assert int(box.run("free -m").stdout.split()[7]) < 128


@pytest.mark.in_memory
def test_a_full_host_refuses_until_there_is_room(make_home):
    home = make_home(capacity_memory_mib=1000).start()
    with home.http() as api, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: api.post("/v1/sandboxes", json={}), range(4)))
    assert sorted(reply.status_code for reply in replies) == [202, 503, 503, 503]
    refusal = next(reply for reply in replies if reply.status_code == 503)
    assert (refusal.json()["code"], refusal.json()["retryable"]) == ("capacity_unavailable", True)
    assert int(refusal.headers["retry-after"]) >= 1
    home.connect(home.sandboxes()[0].id).delete()
    assert home.create().info.state == "running"


@pytest.mark.in_memory
def test_a_full_disk_on_the_host_refuses(make_home):
    with pytest.raises(CapacityError, match="disk"):
        make_home(min_free_disk_mib=2**40).start().create()
