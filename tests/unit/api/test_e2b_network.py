"""E2B's egress fields, as the gateway comes to decide by them."""

import json
from ipaddress import IPv4Network, ip_address

import pytest
from e2b.api.client.models import SandboxNetworkConfig
from e2b.sandbox.sandbox_api import from_client_network_config

from spacebox import InvalidRequestError
from spacebox.api.e2b.sandboxes.network import EgressFields, PolicyTranslator, describe
from spacebox.gateway.http import credentials
from spacebox.gateway.http.messages import Request
from spacebox.gateway.policy import decisions
from spacebox.gateway.policy.decisions import Handling, Peer, RequestLine, Target
from spacebox.gateway.policy.errors import DeniedError
from spacebox.gateway.policy.operator import Operator
from spacebox.model.ids import new_uuid
from spacebox.model.network.policy import NetworkPolicy
from spacebox.model.network.rules import EgressConfig, compile_policy
from spacebox.model.network.suggestions import suggest

ALL, HOST, ADDRESS, OTHER = "0.0.0.0/0", "api.example.com", "11.0.0.1", "11.0.0.2"
OPERATOR = Operator(8080, IPv4Network("240.1.0.0/16"), 1, 1, 1)
KEY_ID = new_uuid()


def translate(internet=None, **fields):
    translator = PolicyTranslator({"key": KEY_ID})
    policy = translator.policy(EgressFields.model_validate(fields), internet)
    return policy, {each.id: each.value for each in translator.credentials}


def setting(host=HOST, **headers):
    return {host: [{"transform": {"headers": headers}}]}


def outcome(policy, host, port, at=None, request_line=None):
    ruleset, target = compile_policy(policy), Target(host, port)
    try:
        handling = decisions.admit(ruleset, OPERATOR, target)[1]
        decisions.check_peer(ruleset, OPERATOR, target, request_line, Peer(ip_address(at or host)))
    except DeniedError as denial:
        return denial.reason
    return handling


def injected(policy, literals, host=HOST):
    egress = EgressConfig(compile_policy(policy), literals | {KEY_ID: "the-secret"})
    request = Request(b"GET", b"/", [], [(b"Authorization", b"mine")], False)
    return credentials.inject(
        egress, Target(host, 443), RequestLine("GET", "/"), request, secure=True
    )


@pytest.mark.parametrize("fields", [{}, {"allowOut": [], "denyOut": [], "rules": {}}])
def test_the_default_is_the_plain_open_policy(fields):
    policy, literals = translate(True, **fields)
    assert policy == NetworkPolicy.model_validate({"egress": {"default_action": "allow"}})
    assert (compile_policy(policy).restricting, literals, describe(policy)) == (False, {}, {})


@pytest.mark.parametrize(
    ("fields", "target", "expected"),
    [
        ({"internet": False}, (ADDRESS, 443), "not_allowed"),
        ({"internet": False, "allowOut": [ADDRESS]}, (ADDRESS, 443), Handling.RAW),
        ({"allowOut": [ADDRESS]}, (OTHER, 22), Handling.RAW),
        ({"denyOut": [ADDRESS]}, (ADDRESS, 22), "deny_rule"),
        ({"denyOut": ["0.0.0.0/1", "128.0.0.0/1"]}, (HOST, 443, "2600::1"), "not_allowed"),
        ({"allowOut": [ALL], "denyOut": [ALL]}, (HOST, 22, ADDRESS), Handling.RAW),
        ({"allowOut": [ALL], "denyOut": [ALL]}, ("10.0.0.1", 80), "refused_range"),
        ({"allowOut": [ADDRESS], "denyOut": ["11.0.0.9/8"]}, (HOST, 22, ADDRESS), Handling.RAW),
        ({"allowOut": [ADDRESS], "denyOut": ["11.0.0.9/8"]}, (HOST, 22, OTHER), "deny_rule"),
        ({"allowOut": [HOST], "denyOut": [ALL]}, (HOST, 443, ADDRESS), Handling.TERMINATED),
        ({"allowOut": [HOST], "denyOut": [ALL]}, (HOST, 8443, ADDRESS), "not_allowed"),
        ({"allowOut": [HOST], "denyOut": [ALL]}, ("8.8.8.8", 853), Handling.RAW),
        ({"allowOut": [HOST], "denyOut": [ALL], "dnsServers": []}, ("8.8.8.8", 853), "deny_rule"),
        ({"denyOut": [ALL], "dnsServers": [ADDRESS]}, (ADDRESS, 853), "deny_rule"),
        ({"denyOut": [ALL], "rules": setting(a="b")}, (HOST, 443, ADDRESS), "not_allowed"),
        ({"rules": setting(a="b")}, (HOST, 443, ADDRESS), Handling.TERMINATED),
        ({"rules": setting(a="b")}, (HOST, 8443, ADDRESS), Handling.RAW),
        ({"rules": setting(f"*.{HOST}", a="b")}, (HOST, 443, ADDRESS), Handling.RAW),
    ],
)
def test_decisions(fields, target, expected):
    assert outcome(translate(**fields)[0], *target) == expected


def test_an_allowance_beats_a_denial_only_for_its_own_requests():
    egress = {"default_action": "allow", "allow_beats_deny": True, "deny": [{"ip": ADDRESS}]}
    egress["allow"] = [{"domain": HOST, "methods": ["GET"]}]
    policy = NetworkPolicy.model_validate({"egress": egress})
    assert outcome(policy, HOST, 443, ADDRESS, RequestLine("GET", "/")) == Handling.TERMINATED
    assert outcome(policy, HOST, 443, ADDRESS, RequestLine("POST", "/")) == "deny_rule"
    assert suggest(policy, [], denied=False).egress.allow_beats_deny
    with pytest.raises(ValueError, match="a denial takes no name"):
        NetworkPolicy.model_validate({"egress": egress | {"deny": [{"domain": HOST}]}})


def test_a_value_joins_text_and_secrets_and_only_credentials_are_masked():
    rules = setting(Authorization=" Bearer ${e2b.secrets.KEY}!", Accept="application/json", E="")
    rules[HOST].insert(0, {"transform": {"headers": {"accept": "earlier"}}})
    injection = injected(*translate(rules=rules | setting("*.example.com", Wide="x")))
    assert dict(injection.headers) == {
        b"authorization": b"Bearer the-secret!",
        b"accept": b"application/json",
        b"e": b"",
        b"Accept-Encoding": b"identity",
    }
    assert set(injection.secrets) == {b"Bearer", b"the-secret", b"!"}


def test_a_request_whose_secret_is_gone_is_denied():
    with pytest.raises(DeniedError, match="deleted"):
        injected(translate(rules=setting(a="b"))[0], {})


def test_details_give_back_the_rules_and_neither_they_nor_the_policy_hold_a_value():
    reach = {"allowOut": [HOST, "*.example.org", ADDRESS, "11.1.0.0/16"], "denyOut": [ALL, OTHER]}
    proxy = {"address": "proxy.example.com:1080", "username": "canary", "password": "canary"}
    policy, _ = translate(**reach, dnsServers=[], rules=setting(a="canary"), egressProxy=proxy)
    assert "canary" not in json.dumps([policy.as_json(), describe(policy)])
    assert NetworkPolicy.model_validate(policy.as_json()) == policy
    assert from_client_network_config(SandboxNetworkConfig.from_dict(describe(policy))) == {
        "allow_out": reach["allowOut"],
        "deny_out": reach["denyOut"],
        "dns_servers": [],
        "rules": {HOST: [{"transform": {}}]},
        "egress_proxy": {"address": proxy["address"]},
    }


def test_a_native_policy_is_described_by_its_hosts():
    allow = [{"domain": HOST, "ports": [port]} for port in (1, 2)] + [{"profile": "packages"}]
    policy = NetworkPolicy.model_validate({"egress": {"default_action": "deny", "allow": allow}})
    assert describe(policy) == {"allowOut": [HOST], "denyOut": [ALL], "dnsServers": []}


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"denyOut": [HOST]}, r"denyOut\[0\].*not a name"),
        ({"allowOut": [HOST]}, "ALL_TRAFFIC"),
        ({"allowOut": ["*"]}, r"allowOut\[0\]"),
        ({"allowOut": [f"https://{HOST}"]}, r"allowOut\[0\]"),
        ({"dnsServers": ["2600::1"]}, "dnsServers.*IPv4"),
        ({"rules": setting("*", a="canary")}, r"rules\['\*'\]"),
        ({"rules": setting(ADDRESS, a="canary")}, "host name"),
        ({"rules": setting(a="canary") | setting(HOST.upper(), a="b")}, "same host"),
        ({"rules": setting(Host="canary")}, "header 'host'"),
        ({"rules": setting(**{"Accept-Encoding": "br"})}, "accept-encoding"),
        ({"rules": setting(a="canary\r\nb: c")}, "printable"),
        ({"rules": setting(a="canary${e2b.secrets.absent}")}, "no secret named absent"),
        ({"rules": setting(a="${e2b.secrets.v2.canary}")}, "randomized"),
        ({"rules": setting(a="${e2b.identity.tokens.aws}")}, "identity"),
        ({"rules": setting(a="${e2b.secrets.key")}, "placeholder"),
        ({"rules": setting(a="${e2b.secrets.key}" * 257)}, "256 parts"),
        ({"egressProxy": {"address": HOST}}, "egressProxy.address"),
        ({"egressProxy": {"address": f"{HOST}:1", "tls": {"enabled": True}}}, "egressProxy.tls"),
        ({"egressProxy": {"address": f"{HOST}:1", "password": "canary"}}, "needs a username"),
        ({"egressProxy": {"address": f"{HOST}:1", "username": "canary" * 50}}, "255 bytes"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_and_without_its_value(fields, said):
    with pytest.raises(InvalidRequestError, match=said) as refusal:
        translate(**fields)
    assert "canary" not in refusal.value.message
