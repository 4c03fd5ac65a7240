"""What a sandbox made through E2B's API takes from its template or snapshot.

No guest here sends a packet.
"""

from e2b import Sandbox, SandboxQuery

from spacebox import Template
from tests.support import oci

ONLY_ONE_HOST = {
    "egress": {"default_action": "deny", "allow": [{"domain": "kept.test"}], "deny": []}
}


def egress_of(server, sandbox):
    return server.connect(sandbox.sandbox_id).network.policy()["egress"]


def test_a_snapshot_s_policy_holds_unless_the_create_has_its_own(server):
    snapshot = server.create(network_policy=ONLY_ONE_HOST).checkpoint().id
    kept = Sandbox.create(snapshot, network={"allow_public_traffic": False})
    assert egress_of(server, kept) == ONLY_ONE_HOST["egress"]
    closed = Sandbox.create(snapshot, allow_internet_access=False)
    assert egress_of(server, closed)["allow"] == []
    opened = Sandbox.create(snapshot, network={"allow_out": ["0.0.0.0/0"]})
    assert egress_of(server, opened)["default_action"] == "allow"


def test_a_template_s_policy_holds_and_its_tags_filter_a_list(server, api, tmp_path):
    access = {"url": server.url, "token": server.token}
    archive = oci.oci_layout(tmp_path / "image", oci.Image([oci.busybox_layer()]))
    Template.build("tagged", archive=archive, memory_mib=128, **access)
    try:
        Template.tag("tagged", "v1", **access)
        first = Sandbox.create("tagged")
        assert egress_of(server, first)["default_action"] == "allow"
        route = "/admin/api/v1/templates/tagged"
        api.put(route, json={"network_policy": ONLY_ONE_HOST}).raise_for_status()
        second = Sandbox.create("tagged:v1")
        assert egress_of(server, second) == ONLY_ONE_HOST["egress"]

        def listed(template):
            found = Sandbox.list(SandboxQuery(template=template)).next_items()
            return {each.sandbox_id for each in found}

        assert listed("tagged") == {first.sandbox_id, second.sandbox_id}
        assert listed("tagged:default") == {first.sandbox_id}
        assert listed("tagged:v1") == {second.sandbox_id}
        assert listed("tagged:absent") == set()
    finally:
        Template.delete("tagged", **access)


def test_a_create_is_replayed_after_its_snapshot_is_deleted(server, api, fresh):
    snapshot = fresh.checkpoint().id
    request = {"json": {"templateID": snapshot}, "headers": {"idempotency-key": "the same"}}
    first = api.post("/sandboxes", **request).raise_for_status().json()
    api.delete(f"/v1/snapshots/{snapshot}").raise_for_status()
    assert api.post("/sandboxes", **request).json()["sandboxID"] == first["sandboxID"]
