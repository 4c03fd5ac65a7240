"""Network rules and secrets through E2B's own SDK, in the lab."""

import os
import secrets

import pytest
from e2b import ALL_TRAFFIC, Sandbox, Secret
from e2b.exceptions import SandboxException, SecretException, SecretNotFoundException

from tests.integration.api.e2b.doorway import doorway
from tests.support.lab.namespaces import INWARD, PROXY, A, F
from tests.support.lab.servers import answering
from tests.support.lab.world import ALLOWED, API_PORT, FORBIDDEN, FRONTED


@pytest.fixture(scope="module")
def where(shared_lab, shared_lab_server):
    """Its first call is made here, outside the lab."""
    with doorway(shared_lab.host, API_PORT) as url, pytest.MonkeyPatch.context() as patch:
        for name in [*os.environ]:
            if name.startswith("E2B_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("E2B_API_URL", url)
        key = shared_lab_server.token
        where = {"api_url": url, "sandbox_url": url, "api_key": key, "domain": "localhost"}
        Sandbox.list(**where).next_items()
        yield where


@pytest.fixture(autouse=True)
def pointed_here(where, lab_server):
    """At the lab's server, so that the shared one need not start."""


def curl(box, *urls):
    """Each one's status, and the gateway's reason if it gave the answer."""
    options = "-s -w '%{http_code}%header{x-spacebox-reason} '" + " -o /dev/null" * len(urls)
    return box.commands.run(f"curl {options} {' '.join(urls)}; true", user="root").stdout.split()


def setting(**headers):
    return [{"transform": {"headers": headers}}]


def test_the_default_is_open_but_for_the_refused_ranges_and_an_update_replaces_it(lab, where):
    box = Sandbox.create("seed", **where)
    urls = f"https://{ALLOWED}", f"http://{F}", f"http://{INWARD['private']}"
    assert curl(box, *urls) == ["200", "200", "403refused_range"]
    assert box.commands.run(f"getent ahostsv4 {ALLOWED}").stdout.split()[0] == A

    reach = {"allow_out": ["*.example.com"], "deny_out": [ALL_TRAFFIC], "dns_servers": [F]}
    box.update_network(reach)
    assert reach.items() <= box.get_info().network.items()
    assert curl(box, *urls[:2], f"https://{FORBIDDEN}") == ["200", "200", "403not_allowed"]
    box.update_network({"allow_out": [A], "deny_out": ["11.0.0.0/8"]})
    assert curl(box, *urls[:2]) == ["200", "403deny_rule"]
    box.update_network({})
    assert curl(box, *urls[:2]) == ["200", "200"]
    assert lab.inside.connections == []


def test_without_internet_access_nothing_leaves(lab, where):
    box = Sandbox.create("seed", allow_internet_access=False, **where)
    assert curl(box, f"https://{ALLOWED}", f"http://{A}") == ["403not_allowed"] * 2
    assert lab.a.connections == lab.resolver.asked == []
    box.update_network({"allow_internet_access": True})
    assert curl(box, f"http://{A}") == ["200"]


def test_headers_and_a_proxy_s_login_arrive_and_are_kept_nowhere(lab, lab_server, where):
    value, literal, password = canaries = [f"canary-{secrets.token_hex(8)}" for _ in range(3)]
    secret = Secret.create("Model-Key", value, **where)
    lab.socks.login = ("user", password)
    rules = {
        "*.example.com": setting(Authorization=f"Bearer {Secret.fill(secret)}"),
        FRONTED: setting(**{"X-Token": literal, "X-Team": "a-plain-label"}),
    }
    proxy = {"address": f"{PROXY}:1080", "username": "user", "password": password}
    box = Sandbox.create("seed", network={"rules": rules, "egress_proxy": proxy}, **where)
    lab.front.routes["*"] = answering(f"{literal} a-plain-label".encode())
    echoed = box.commands.run(f"curl -sS --http1.1 https://{FRONTED}").stdout
    assert echoed == "*" * 23 + " a-plain-label"
    (seen,) = lab.front.requests
    assert (seen.header("x-token"), seen.header("authorization")) == (literal, None)

    assert curl(box, f"https://{ALLOWED}") == ["200"]
    Secret.update("model-key", "second", **where)
    box.pause()
    assert curl(box.connect(), f"https://{ALLOWED}") == ["200"]
    Secret.destroy(secret.secret_id, **where)
    assert curl(box, f"https://{ALLOWED}") == ["403credential_unavailable"]
    sent = [each.header("authorization") for each in lab.a.requests]
    assert (sent, lab.socks.asked[-1]) == ([f"Bearer {value}", "Bearer second"], f"{A}:443")

    assert box.get_info().network["egress_proxy"] == {"address": proxy["address"]}
    files = [each for each in lab_server.paths.home.iterdir() if each.is_file()]
    kept = repr(box.get_info()).encode() + b"".join(each.read_bytes() for each in files)
    assert [each for each in canaries if each.encode() in kept + lab_server.log.encode()] == []
    assert lab_server.query("SELECT id FROM credentials WHERE ephemeral")
    box.update_network({})
    assert not lab_server.query("SELECT id FROM credentials WHERE ephemeral")


@pytest.mark.parametrize(
    ("network", "said"),
    [
        ({"dns_servers": [INWARD["private"]]}, "dnsServers.*refused address"),
        ({"egress_proxy": {"address": "127.0.0.1:1080"}}, "egressProxy.*refused address"),
        ({"egress_proxy": {"address": f"{PROXY}:1080", "tls": True}}, "egressProxy.tls"),
        ({"rules": {ALLOWED: setting(Key=Secret.fill("absent"))}}, "no secret named absent"),
    ],
)
def test_what_cannot_be_honoured_makes_no_sandbox(lab_server, where, network, said):
    with pytest.raises(SandboxException, match=said):
        Sandbox.create("seed", network=network, **where)
    assert [each.id for each in lab_server.sandboxes()] == [lab_server.guest.box.id]


def test_secrets_are_named_versioned_listed_and_private_to_an_organization(lab_server, where):
    first = Secret.create("One", "value", {"team": "a"}, **where)
    Secret.create("two", "value", **where)
    assert (first.name, first.version, first.placeholder) == ("one", 1, "${e2b.secrets.one}")
    assert Secret.get_info(first.secret_id, **where) == first
    assert Secret.get_info("ONE", include_placeholder=False, **where).placeholder is None
    assert Secret.update("one", "next", **where).metadata == {"team": "a"}
    updated = Secret.update("one", "last", {}, **where)
    assert (updated.version, updated.metadata, Secret.fill(updated)) == (3, {}, first.placeholder)
    pages = Secret.list(limit=1, **where)
    assert [[each.name for each in pages.next_items()] for _ in "12"] == [["one"], ["two"]]
    assert not pages.has_next

    key = lab_server.cli("keys", "create", "--org", "secret-rival").stdout.decode().strip()
    rival = where | {"api_key": key}
    assert Secret.list(**rival).next_items() == []
    assert not Secret.destroy(first.secret_id, **rival)
    with pytest.raises(SecretNotFoundException):
        Secret.update("one", "theirs", **rival)
    with pytest.raises(SandboxException, match="no secret named one"):
        Sandbox.create("seed", network={"rules": {ALLOWED: setting(K=first.placeholder)}}, **rival)

    for name, value, options, said in (
        ("one", "canary", {}, "already"),
        ("sec_x", "canary", {}, "name"),
        ("three", "canary\n", {}, "printable"),
        ("three", "canary", {"metadata": {"k": "v" * 1025}}, "metadata"),
        ("three", "canary", {"randomized_placeholder": True}, "randomizedPlaceholder"),
    ):
        with pytest.raises(SecretException, match=said) as refusal:
            Secret.create(name, value, **options, **where)
        assert "canary" not in str(refusal.value)
    assert [Secret.destroy(name, **where) for name in ("one", "two", "two")] == [True, True, False]
    assert Secret.create("one", "again", **where).version == 1
    assert Secret.destroy("one", **where)
