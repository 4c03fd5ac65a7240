"""Policies and credentials over HTTP. No guest here sends a packet."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from spacebox import Credential, InvalidRequestError
from tests.support.home import WAIT, detail

ROUTE = "/v1/credential-references"
NOBODY = str(uuid.uuid4())
HEADER = {"header_name": "Authorization", "credential_reference_id": NOBODY}
RULE = {
    "rule_id": "r",
    "destination": {"exact_host": "example.com"},
    "credential_header_bindings": [HEADER],
}


def allowing(*destinations, **rest):
    return {"egress": {"default_action": "deny", "allow": list(destinations)}, **rest}


def with_rule(**changes):
    return allowing(network_credential_rules=[RULE | changes])


def stored(api, **fields):
    body = {"provider": "stored", "request_id": str(uuid.uuid4()), "value": "a-secret-value"}
    return api.post(ROUTE, json=body | fields)


def patch(api, box, policy, headers=WAIT):
    change = {"mode": "set", "policy": policy}
    return api.patch(f"/v1/sandboxes/{box.id}", json={"network_policy": change}, headers=headers)


@pytest.mark.parametrize(
    ("policy", "status", "field"),
    [
        ({}, 422, "egress"),
        ({"egress": {"default_action": "deny", "alow": []}}, 422, "egress.alow"),
        (allowing({}), 422, "egress.allow[0]"),
        (allowing({"domain": "a.test", "ip": "11.0.0.1"}), 422, "egress.allow[0]"),
        (allowing({"domain": "https://a.test"}), 422, "egress.allow[0].domain"),
        (allowing({"domain": "*.a.test"}), 422, "egress.allow[0].domain"),
        (allowing({"domain": "127.1"}), 422, "egress.allow[0].domain"),
        (allowing({"wildcard_domain": "*"}), 422, "egress.allow[0].wildcard_domain"),
        (allowing({"cidr": "11.0.0.1/8"}), 422, "egress.allow[0].cidr"),
        (allowing({"domain": "a.test", "ports": []}), 422, "egress.allow[0].ports"),
        (allowing({"domain": "a.test", "protocol": "tcp"}), 422, "egress.allow[0]"),
        (
            allowing({"domain": "a.test", "path_prefix": "/a/../b"}),
            422,
            "egress.allow[0].path_prefix",
        ),
        (allowing(*[{"domain": "a.test"}] * 1001), 422, "egress.allow"),
        (allowing({"domain": "a.test", "methods": ["GET"]}, tls_interception="off"), 422, ""),
        (with_rule() | {"tls_interception_exemptions": [{"wildcard_domain": "*.com"}]}, 422, ""),
        (with_rule(credential_header_bindings=[]), 422, "network_credential_rules[0]"),
        (with_rule(credential_header_bindings=[HEADER] * 2), 422, "network_credential_rules[0]"),
        (
            with_rule(credential_header_bindings=[HEADER | {"header_name": "Host"}]),
            422,
            "network_credential_rules[0].credential_header_bindings[0].header_name",
        ),
        (with_rule(), 400, "network_credential_rules[0]"),
        (allowing({"profile": "unknown"}), 400, "egress.allow[0].profile"),
    ],
)
def test_a_bad_policy_names_its_field_and_creates_nothing(server, api, policy, status, field):
    response = api.post("/v1/sandboxes", json={"network_policy": policy})
    assert (response.status_code, detail(response, "field")) == (
        status,
        f"network_policy.{field}".rstrip("."),
    )
    assert len(server.sandboxes()) == 1


def test_a_policy_is_set_shown_and_reset_in_any_state(api, fresh):
    route = f"/v1/sandboxes/{fresh.id}"
    first = api.get(f"{route}/network-policy")
    assert first.json() == {
        "version": "v1",
        "egress": {"default_action": "deny", "allow": [], "deny": []},
    }
    fresh.pause()
    operation = patch(api, fresh, allowing({"domain": "Example.COM."})).json()["operation"]
    assert (operation["kind"], operation["result"]["state"]) == ("update_sandbox", "paused")
    second = api.get(f"{route}/network-policy")
    assert second.json()["egress"]["allow"] == [{"domain": "example.com"}]
    change = {"network_policy": {"mode": "inherit_template_default"}, "metadata": {"a": 1}}
    assert api.patch(route, json=change, headers=WAIT).json()["sandbox"]["metadata"] == {"a": 1}
    assert (
        api.get(f"{route}/network-policy").headers["etag"]
        == first.headers["etag"]
        != second.headers["etag"]
    )


def test_a_credential_is_made_once_and_never_shown(api):
    first = stored(api, request_id="once", hosts=["*.Example.com"])
    reference = first.json()["credential_reference_id"]
    assert (first.status_code, first.json()["hosts"]) == (201, ["*.example.com"])
    assert stored(api, request_id="once", value="another-value").status_code == 409
    rotated = api.put(f"{ROUTE}/{reference}", json={"value": "another-value"})
    assert "value" not in first.text + rotated.raise_for_status().text + api.get(ROUTE).text
    assert api.delete(f"{ROUTE}/{reference}").status_code == 204
    assert (
        stored(api, request_id="once", hosts=["*.example.com"]).json()["credential_reference_id"]
        == reference
    )
    assert api.get(f"{ROUTE}/{reference}").status_code == 404


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"value": "line\r\nX-Injected: hidden"}, "value"),
        ({"value": ""}, "value"),
        ({"provider": "aws_secrets_manager", "secret_arn": "arn"}, "provider"),
        ({"hosts": ["https://example.com"]}, "hosts[0]"),
    ],
)
def test_a_bad_credential_is_refused_without_repeating_it(api, fields, field):
    response = stored(api, **fields)
    assert (response.status_code, detail(response, "field")) == (400, field)
    assert "hidden" not in response.text


def test_a_credential_serves_only_its_hosts_and_its_organization(server, api, fresh):
    def using(reference, host):
        binding = HEADER | {"credential_reference_id": reference}
        return with_rule(destination={"exact_host": host}, credential_header_bindings=[binding])

    ours = stored(api, hosts=["*.example.com"]).json()["credential_reference_id"]
    assert patch(api, fresh, using(ours, "example.net")).status_code == 403
    assert patch(api, fresh, using(ours, "api.example.com")).status_code == 202
    assert api.delete(f"{ROUTE}/{ours}").status_code == 412
    with server.http(
        server.cli("keys", "create", "--org", "rival").stdout.decode().strip()
    ) as rival:
        assert rival.get(ROUTE).json()["data"] == []
        for response in (
            rival.get(f"{ROUTE}/{ours}"),
            rival.put(f"{ROUTE}/{ours}", json={"value": "taken-over"}),
            rival.delete(f"{ROUTE}/{ours}"),
            patch(rival, fresh, allowing()),
            *(
                rival.get(f"/v1/sandboxes/{fresh.id}/{x}")
                for x in ("network-policy", "egress-events", "egress-summary")
            ),
        ):
            assert response.status_code == 404
        assert (
            rival.post(
                "/v1/sandboxes", json={"network_policy": using(ours, "a.example.com")}
            ).status_code
            == 400
        )


def test_the_cli_stores_uses_rotates_and_deletes_a_secret(server):
    secret = (
        server.cli("secrets", "create", "--host", "example.com", input=b"first-value\n")
        .stdout.decode()
        .strip()
    )
    printed = server.cli(
        "run", "--secret", f"KEY@example.com={secret}", "--", "printenv", "KEY"
    ).stdout
    assert printed.startswith(b"spacebox-placeholder-")
    server.cli("secrets", "rotate", secret, input=b"second-value")
    assert secret in server.cli("secrets", "ls", "--json").stdout.decode()
    server.cli("secrets", "rm", secret)
    assert secret not in [each.id for each in Credential.list(url=server.url, token=server.token)]
    for flag in ("KEY=typed-by-mistake", "UNSET@example.com", "PATH@*.example.com"):
        refused = server.cli("run", "--secret", flag, "--", "true", check=False)
        assert (refused.returncode, b"typed-by-mistake" in refused.stderr) == (125, False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.toml", '[egress]\r\nallow = ["example.com", {cidr = "11.0.0.0/8"}]\r\n'),
        ("p", '{"egress": {"allow": [{"domain": "example.com"}, "11.0.0.0/8"]}}'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_policy_file_as_people_save_it(box, tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding)
    box.network.set(tmp_path / name)
    assert box.network.policy()["egress"]["allow"] == [
        {"domain": "example.com"},
        {"cidr": "11.0.0.0/8"},
    ]
    box.network.set()


@pytest.mark.parametrize(
    "text", ['{"egress": {"deny": ["a.test"], "deny": []}}', "egress = 3", "[egress", "allow = []"]
)
def test_a_mistake_in_a_policy_file_is_refused(box, tmp_path, text):
    (tmp_path / "policy").write_text(text)
    with pytest.raises(InvalidRequestError, match="policy"):
        box.network.set(tmp_path / "policy")


def test_a_conditional_update_is_refused_once_the_policy_has_changed(api, fresh):
    read = api.get(f"/v1/sandboxes/{fresh.id}/network-policy").headers["etag"]
    first, second = allowing({"domain": "first.test"}), allowing({"domain": "second.test"})
    assert patch(api, fresh, first, {"if-match": f'"other", W/{read}'}).status_code == 202
    for stale in (read, "", "nonsense"):
        refused = patch(api, fresh, second, {"if-match": stale})
        assert (refused.status_code, detail(refused, "reason")) == (412, "policy_changed")
    assert fresh.network.policy()["egress"]["allow"] == first["egress"]["allow"]
    assert patch(api, fresh, second, {"if-match": "*"}).status_code == 202


def test_changes_to_a_policy_at_the_same_time_are_all_kept(server, fresh):
    fresh.network.set(secrets={"T@kept.test": "a-secret"})
    expected = fresh.network.policy()
    hosts = [f"host{number}.test" for number in range(8)]
    with ThreadPoolExecutor(len(hosts)) as pool:
        list(pool.map(lambda host: fresh.network.add(allow=host), hosts))
    seen = []

    def drop_the_first_host(policy):
        if not seen:
            server.cli("egress", "add", fresh.id, "--deny", "no.test")
        seen.append(policy)
        policy["egress"]["allow"].remove({"domain": hosts[0]})
        return policy

    fresh.network.update(drop_the_first_host)
    policy = fresh.network.policy()
    assert len(seen) == 2
    assert sorted(rule["domain"] for rule in policy["egress"]["allow"]) == hosts[1:]
    assert policy["egress"]["deny"] == [{"domain": "no.test"}]
    assert policy["network_credential_rules"] == expected["network_credential_rules"]
