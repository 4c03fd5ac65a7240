"""Stats, lifecycle events, and the routes for pools and snapshots."""

import json

import pytest

from spacebox import Pools
from tests.support.home import WAIT, events, eventually
from tests.support.lab.guest import Guest
from tests.support.lab.world import ALLOWED, FORBIDDEN

POOLS = "/admin/api/v1/warm-pools"


def test_stats_count_what_the_guest_did(lab_server):
    guest = Guest(lab_server.create(allow=ALLOWED))
    before = guest.box.stats()
    assert [guest.get(f"http://{host}").status for host in (ALLOWED, FORBIDDEN)] == [200, 403]
    assert guest.box.stats().tcp_active_connections == 2
    guest.call("close_all")
    eventually(lambda: guest.box.stats().tcp_active_connections == 0)
    after = guest.box.stats()
    assert (after.tcp_total_connections, after.tcp_denied_connections) == (2, 1)
    assert after.cpu_usage_usec > before.cpu_usage_usec
    assert (
        after.network_rx_bytes > after.bytes_forwarded > 0 < after.memory_current < after.memory_max
    )


@pytest.mark.in_memory
def test_the_streams_follow_a_sandbox_until_it_is_deleted(api, fresh):
    route = f"/v1/sandboxes/{fresh.id}"
    with (
        api.stream("GET", f"{route}/metrics-stream") as metrics,
        api.stream("GET", f"{route}/lifecycle-events") as life,
    ):
        samples = (
            json.loads(line[6:]) for line in metrics.iter_lines() if line.startswith("data: ")
        )
        assert next(samples)["sandbox_id"] == fresh.id
        fresh.suspend()
        assert api.get(f"{route}/stats").status_code == 409
        with api.stream(
            "GET", f"{route}/lifecycle-events", headers={"last-event-id": str(2**21 + 2)}
        ) as later:
            resumed = next(events(later))
        fresh.delete()
        seen = list(events(life))
        list(samples)
    kinds = [each["event"]["kind"] for each in seen if each["event_type"] == "operation.completed"]
    assert kinds == ["create_sandbox", "suspend_sandbox", "delete_sandbox"]
    assert resumed == seen[5]


@pytest.mark.in_memory
def test_pools_are_the_operators_and_follow_what_is_asked(make_home):
    home = make_home(warm_pool_size=0).start()
    where = {"url": home.url, "token": home.token}
    pool = Pools.set(2, **where)
    eventually(lambda: Pools.list(**where)[0].ready_slots == 2, 200)
    home.kill()
    left = home.pooled
    home.start()
    assert not [jail for jail in left if jail.program]
    assert Pools.set(0, max_size=1, **where).id == pool.id
    eventually(lambda: not home.pooled)
    home.create()
    eventually(lambda: Pools.list(**where)[0].ready_slots == 1, 200)
    home.cli("pools", "rm", pool.id)
    eventually(lambda: not home.pooled)
    with home.http() as api:
        assert (
            api.put(POOLS, json={"template_name": "none", "target_ready_slots": 1}).status_code
            == 400
        )
    with home.http(home.cli("keys", "create", "--org", "tenant").stdout.decode().strip()) as tenant:
        assert tenant.get(POOLS).status_code == 403


@pytest.mark.in_memory
def test_a_snapshot_is_one_organizations(server, api, fresh):
    first, again = (
        api.post(
            f"/v1/sandboxes/{fresh.id}:checkpoint", headers=WAIT | {"idempotency-key": "k"}
        ).json()
        for _ in range(2)
    )
    assert (
        first["snapshot_id"] == again["snapshot_id"] == first["operation"]["result"]["snapshot_id"]
    )
    route = f"/v1/snapshots/{first['snapshot_id']}"
    with server.http(
        server.cli("keys", "create", "--org", "rival").stdout.decode().strip()
    ) as rival:
        create = rival.post("/v1/sandboxes", json={"snapshot_id": first["snapshot_id"]})
        fork = rival.post(f"/v1/sandboxes/{fresh.id}:fork")
        assert {
            each.status_code for each in (rival.get(route), rival.delete(route), create, fork)
        } == {404}
    resized = api.post(
        "/v1/sandboxes", json={"snapshot_id": first["snapshot_id"], "resources": {"vcpu": 2}}
    )
    assert (resized.status_code, api.get(route).status_code) == (400, 200)


def test_the_cli_takes_a_sandbox_through_it_all(server):
    def cli(*args):
        return server.cli(*args).stdout.decode().strip()

    box = cli("create", "--idle-timeout", "1h")
    cli("exec", box, "touch", "/dev/shm/before")
    snapshot = cli("snapshot", "create", box, "label")
    cli("exec", box, "touch", "/dev/shm/after")
    cli("suspend", box)
    assert cli("exec", cli("fork", box), "ls", "/dev/shm") == "after\nbefore"
    cli("snapshot", "rollback", box, "label")
    assert (
        cli("exec", box, "ls", "/dev/shm")
        == cli("run", "--snapshot", snapshot, "ls", "/dev/shm")
        == "before"
    )
    assert json.loads(cli("stats", "--json", box))["memory_current"] > 0
    cli("snapshot", "rm", snapshot)
    assert json.loads(cli("snapshot", "ls", "--json")) == []
