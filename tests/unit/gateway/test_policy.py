"""Names, addresses and decisions. Nothing here dials."""

import ipaddress
import socket
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spacebox.gateway.policy import decisions, paths
from spacebox.gateway.policy.decisions import Handling, Peer, RequestLine, Target
from spacebox.gateway.policy.errors import DeniedError
from spacebox.gateway.policy.operator import Operator
from spacebox.model.network import addresses, hostnames, shorthand
from spacebox.model.network.policy import NetworkPolicy
from spacebox.model.network.rules import compile_policy

OPERATOR = Operator(8080, ipaddress.IPv4Network("198.18.0.0/15"), 1, 1, 1)
label = st.from_regex(r"[a-z][a-z0-9-]{0,5}", fullmatch=True)
name = st.lists(label, min_size=1, max_size=4).map(".".join)
hostile = st.text("aA1.*-_x0[]:%@/ \0\nİK", max_size=12)


def ruleset(allow=(), deny=(), default="deny", **rest):
    sides = {
        "allow": list(map(shorthand.destination, allow)),
        "deny": list(map(shorthand.destination, deny)),
    }
    return compile_policy(NetworkPolicy(egress={"default_action": default, **sides}, **rest))


def handling(rules, host, port):
    with suppress(DeniedError):
        return decisions.admit(rules, OPERATOR, Target(host, port))[1]


@given(name, name)
def test_a_wildcard_matches_on_label_boundaries(parent, other):
    below = other.split(".")[-len(parent.split(".")) :] == parent.split(".") and other != parent
    assert hostnames.matches(f"*.{parent}", other) == below
    assert hostnames.matches(f"*.{parent}", f"{other}.{parent}")
    assert not hostnames.matches(f"*.{parent}", f"x{parent}")
    assert hostnames.matches(parent, other) == (parent == other)


@given(hostile)
def test_a_canonical_name_is_unambiguous(text):
    try:
        canonical = hostnames.canonical_name(text)
    except ValueError:
        return
    assert canonical == text.lower().removesuffix(".") == hostnames.canonical_name(canonical)
    assert set(canonical) <= set("abcdefghijklmnopqrstuvwxyz0123456789.-_")
    with pytest.raises(OSError, match="illegal IP"):
        socket.inet_aton(canonical)


@given(st.ip_addresses())
def test_whatever_python_knows_is_not_public_is_refused(address):
    if not addresses.embedded(address) and (not address.is_global or address.is_multicast):
        assert addresses.refused_kind(address)


@given(
    st.one_of(*(st.ip_addresses(network=n) for n in addresses.REFUSED if n.version == 4)),
    st.integers(0, 2**32 - 1),
)
def test_a_refused_address_is_refused_in_every_embedding(inner, noise):
    number = int(inner)
    for outer in (
        0xFFFF << 32 | number,
        0xFFFF << 48 | number,
        0x64_FF9B << 96 | number,
        0x2002 << 112 | number << 80 | noise,
        0x2001_0000 << 96 | 0x0808_0808 << 64 | number ^ 0xFFFF_FFFF,
        0x2600 << 112 | noise << 64 | 0x5EFE << 32 | number,
        number,
    ):
        assert addresses.refused_kind(ipaddress.IPv6Address(outer))


@pytest.mark.parametrize(
    "text", ["11.22.33.44", "2600:1::1", "64:ff9b::b16:212c", "100.128.0.0", "172.32.0.0"]
)
def test_public_addresses_are_not_refused(text):
    assert addresses.refused_kind(ipaddress.ip_address(text)) is None


@given(name, st.integers(1, 65535), st.sampled_from(["allow", "deny"]))
def test_deny_beats_allow_for_lookups_and_on_every_port(host, port, default):
    rules = ruleset([host, f"tcp://{host}:{port}"], [host], default)
    assert handling(rules, host, port) is None
    with pytest.raises(DeniedError, match=r"egress.deny\[0\]"):
        decisions.allow_lookup(rules, host)


@pytest.mark.parametrize(
    ("policy", "host", "port", "expected"),
    [
        ({"allow": ["a.test"]}, "a.test", 443, Handling.TERMINATED),
        ({"allow": ["a.test"]}, "a.test", 22, None),
        ({"allow": ["a.test:8443"]}, "a.test", 443, None),
        ({"allow": ["a.test:8443"]}, "a.test", 8443, Handling.TERMINATED),
        ({"allow": ["tcp://a.test:443"]}, "a.test", 443, Handling.RAW),
        (
            {"allow": ["tcp://a.test:443"], "deny": ["POST a.test"]},
            "a.test",
            443,
            Handling.TERMINATED,
        ),
        ({"allow": ["a.test"], "tls_interception": "off"}, "a.test", 443, Handling.BY_NAME),
        (
            {"allow": ["a.test:22", "tcp://a.test:22"], "deny": ["PUT a.test"]},
            "a.test",
            22,
            Handling.RAW,
        ),
        ({"allow": ["11.0.0.0/8"]}, "11.1.1.1", 22, Handling.RAW),
        ({"allow": ["11.0.0.0/8"]}, "11.1.1.1", 443, Handling.TERMINATED),
        ({"allow": ["11.0.0.0/8"]}, "a.test", 443, None),
        ({"default": "allow"}, "11.1.1.1", 443, Handling.RAW),
        ({"default": "allow", "deny": ["12.0.0.1"]}, "11.1.1.1", 443, Handling.RAW),
        ({"default": "allow", "deny": ["a.test"]}, "11.1.1.1", 443, Handling.TERMINATED),
        ({"default": "allow", "tls_interception": "on"}, "a.test", 443, Handling.TERMINATED),
    ],
)
def test_how_closely_a_connection_is_inspected(policy, host, port, expected):
    assert handling(ruleset(**policy), host, port) is expected


def test_a_denial_by_path_holds_on_every_inspected_port():
    rules = ruleset(["a.test:8443"], ["a.test/admin"])
    with pytest.raises(DeniedError, match="denied by the rule"):
        decisions.allow_request(rules, Target("a.test", 8443), RequestLine("GET", "/admin"))


def test_a_listed_range_opens_only_to_the_requests_that_name_it():
    operator = Operator(**vars(OPERATOR) | {"allow_ranges": (ipaddress.ip_network("10.0.0.0/8"),)})
    rules, target = ruleset(["GET a.test"], default="allow"), Target("a.test", 443)
    peer = Peer(ipaddress.ip_address("10.0.0.1"))
    decisions.check_peer(rules, operator, target, RequestLine("GET", "/"), peer)
    with pytest.raises(DeniedError, match="only to a rule that names it"):
        decisions.check_peer(rules, operator, target, RequestLine("POST", "/"), peer)


@given(
    st.lists(
        st.sampled_from(["/", ".", "..", "%2e", "%2f", "%5c", "%25", "2e", "\\", ";", "a"]),
        max_size=8,
    )
)
def test_no_allowed_path_resolves_outside_its_prefix(pieces):
    from posixpath import normpath
    from urllib.parse import unquote

    path = "/open/" + "".join(pieces)
    with suppress(DeniedError):
        if paths.surely_under("/open", path):
            for reading in (path, unquote(path), unquote(unquote(path))):
                assert f"{normpath(reading.replace(chr(92), '/'))}/".startswith("/open/")


@pytest.mark.parametrize(
    ("short", "long"),
    [
        (" Example.com ", {"domain": "Example.com"}),
        ("*.example.com:80,81", {"wildcard_domain": "*.example.com", "ports": [80, 81]}),
        ("tcp://example.com:22", {"domain": "example.com", "ports": [22], "protocol": "tcp"}),
        ("https://example.com/", {"domain": "example.com", "ports": [443]}),
        (
            "GET, HEAD example.com/a",
            {"domain": "example.com", "methods": ["GET", "HEAD"], "path_prefix": "/a"},
        ),
        ("192.0.2.0/24:5432", {"cidr": "192.0.2.0/24", "ports": [5432]}),
        ("2001:db8::/32", {"cidr": "2001:db8::/32"}),
        ("[2001:db8::1]:443", {"ip": "2001:db8::1", "ports": [443]}),
        ("@name", {"profile": "name"}),
    ],
)
def test_shorthand(short, long):
    assert shorthand.destination(short) == long
