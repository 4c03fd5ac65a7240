"""The operator's rules, which stand above every policy."""

import pytest

from tests.support.lab.guest import GATEWAY, Guest
from tests.support.lab.namespaces import HOST, INWARD, LISTED, MIRROR, A
from tests.support.lab.world import ALLOWED, API_PORT, FORBIDDEN


@pytest.mark.parametrize("rule", ["*", "0.0.0.0/0"])
def test_an_open_policy_reaches_no_refused_range_even_a_listed_one(lab, guest, rule):
    guest.allow(rule)
    for address in (HOST, MIRROR, GATEWAY, *(each for each in INWARD.values() if ":" not in each)):
        assert guest.get(f"http://{address}").denial == "refused_range"
    assert guest.get(f"http://{LISTED}").denial == "unnamed_range"
    assert lab.inside.connections == lab.own.connections == []
    assert guest.get(f"http://{A}").status == 200


@pytest.mark.parametrize("rule", [LISTED, "10.0.0.0/8", "listed.example.com"])
@pytest.mark.parametrize("rest", [[], ["*"]], ids=["alone", "in an open policy"])
def test_a_listed_range_is_reached_through_a_rule_that_names_it(guest, rule, rest):
    guest.allow(rule, *rest)
    assert guest.get(f"http://{rule if rule.endswith('com') else LISTED}").status == 200


def test_naming_a_range_that_is_not_listed_does_not_open_it(lab, guest):
    guest.allow(INWARD["private"])
    assert guest.get(f"http://{INWARD['private']}").denial == "refused_range"
    assert lab.inside.connections == []


def test_the_api_is_never_reached(guest):
    guest.allow(f"api.example.com:80,{API_PORT}")
    assert guest.get(f"http://api.example.com:{API_PORT}/healthz").denial == "api_port"
    assert guest.get("http://api.example.com").status == 200


def test_a_pinned_name_is_not_looked_up(lab, guest):
    guest.allow("pinned.example.com")
    assert guest.get("https://pinned.example.com").status == 200
    guest.allow("*")
    assert guest.resolve("pinned.example.com") == [A]
    assert (lab.a.connections, lab.resolver.asked) == ([443], [])


@pytest.mark.parametrize("rule", ["*", "*.example.com"])
def test_a_mirror_is_reached_under_any_policy_that_allows_it(lab, guest, rule):
    mirror, beside = "mirror.example.com", "beside-the-mirror.example.com"
    assert guest.get(f"https://{mirror}").denial == "not_allowed"
    guest.allow(rule)
    assert guest.get(f"https://{beside}").denial == "refused_range"
    assert guest.connect(mirror, 443, sni=beside).request("/", beside).denial == "sni_mismatch"
    assert guest.connect(mirror, 80).request("/", beside).denial == "host_mismatch"
    assert guest.get(f"http://{mirror}:8080").status == 403
    assert lab.inside.connections == []
    assert guest.get(f"https://{mirror}").status == 200


def test_a_profile_stands_for_its_destinations(guest):
    guest.allow("@lab")
    assert guest.get(f"https://{ALLOWED}").status == 200
    assert guest.connect(ALLOWED, 22).recv().startswith(b"SSH")
    assert guest.get(f"https://{FORBIDDEN}").status == 403


def test_sandboxes_share_nothing(lab, lab_server, guest):
    other = Guest(lab_server.create(allow="*"))
    guest.allow(ALLOWED)
    (synthetic_ip,) = guest.resolve(ALLOWED)
    assert other.connect(synthetic_ip, 80).request("/", synthetic_ip).denial == "refused_range"
    # Every guest has the same address, so a neighbour's is one's own.
    next(iter(other.box.start("python3 -um http.server 8000")))
    assert other.get("http://169.254.64.2:8000/dev/").status == 404
    guest.allow("*", "169.254.64.0/24")
    with pytest.raises(ConnectionRefusedError):
        guest.connect("169.254.64.2", 8000)
    assert guest.get(f"http://{GATEWAY}:8000").denial == "refused_range"
    assert lab.a.connections == []
