"""A replica and a node: each serves its own metrics, and one trail has what both did."""

import secrets
from contextlib import closing

import pytest

from tests.integration.server.reading import Metrics, logged, scrape, trail
from tests.support.cluster.remote import RemoteHome, Services
from tests.support.home import eventually
from tests.support.lab.world import ALLOWED, SETTINGS

pytestmark = pytest.mark.cluster


@pytest.fixture
def node(lab, tmp_path):
    token = secrets.token_hex(16)
    with closing(Services(tmp_path / "services")) as services:
        home = RemoteHome(services, tmp_path / "home", **SETTINGS, metrics_token=token)
        with closing(lab.configure(home)):
            yield home.start()


def test_a_cluster_is_seen_as_one_server_is(node):
    token, api = node.env["SPACEBOX_METRICS_TOKEN"], node.http()
    box = node.create(allow=ALLOWED, secrets={f"TOKEN@{ALLOWED}": "a-secret-value"})
    box.run(f'curl -sf -H "Authorization: Bearer $TOKEN" https://{ALLOWED}').check()

    assert [scrape(node.health_url, each).status_code for each in (None, node.token)] == [401] * 2
    ours, theirs = Metrics(node.health_url, token), Metrics(node.url, token)
    assert ours("node_serving") == ours("gateway_up") == ours("node_sandboxes") == 1
    assert ours("egress_decisions_total", verdict="allowed", protocol="https") == 1
    assert ours("warm_pool_requests_total") == 1
    assert theirs("nodes", state="ready") == theirs("capacity_vcpu", kind="used") == 1
    assert theirs("operation_seconds_count", action="create", boot_mode="snapshot") == 1
    assert theirs("egress_decisions_total") == theirs("node_disk_free_bytes") == 0

    box.delete()
    [use] = eventually(lambda: trail(api, sandbox_id=box.id, action="credential.use"))
    assert use["details"]["requests"] == 1
    for verb in ("drain", "resume"):
        api.post(f"/admin/api/v1/nodes/{node.id}:{verb}").raise_for_status()
    assert [(each["action"], each["actor"]) for each in trail(api, target=node.id)] == [
        ("node.join", "node"),
        ("node.drain", "key"),
        ("node.resume", "key"),
    ]
    assert logged(node, event="serving")
    assert logged(node.replica, event="request", sandbox_id=box.id)
    assert [each for each in (token, "a-secret-value") if each in node.log + node.replica.log] == []
