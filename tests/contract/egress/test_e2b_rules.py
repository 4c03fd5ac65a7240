"""What the native policy has for E2B's sake, tried by root in a real guest."""

import pytest

from spacebox import Credential, ForbiddenError, InvalidRequestError
from tests.support.lab.guest import Guest, Http2
from tests.support.lab.namespaces import HOST, INWARD, LISTED, PROXY, A, F
from tests.support.lab.servers import answering
from tests.support.lab.world import ALLOWED, API_PORT, FORBIDDEN, FRONTED

SOCKS = {"host": PROXY, "port": 1080}
ALLOW_WINS = {"allow_beats_deny": True}
LAB_RANGE = "11.22.33.0/24"


@pytest.fixture
def stored(lab_server):
    def store(value, **options):
        return Credential.create(value, url=lab_server.url, token=lab_server.token, **options)

    return store


def sets(host, *credentials, masked=True):
    parts = [{"credential_reference_id": each.id, "masked": masked} for each in credentials]
    return {"host": host, "headers": {"X-Key": parts} if parts else {}}


def last_reason(guest):
    return guest.box.network.events()[-1].reason


def test_an_allowance_beats_a_denial_only_when_asked_to(lab, guest):
    guest.allow("*", f"tcp://{A}", deny=[LAB_RANGE])
    assert guest.get(f"http://{A}").denial == "deny_rule"
    assert lab.a.connections == []

    guest.allow("*", f"tcp://{A}", FRONTED, deny=[LAB_RANGE], egress=ALLOW_WINS)
    assert guest.connect(A, 22).recv().startswith(b"SSH")
    assert guest.get(f"https://{ALLOWED}").body == guest.get(f"https://{FRONTED}").body == b"ok"
    assert guest.get(f"https://{FORBIDDEN}").denial == "deny_rule"
    assert guest.get(f"http://{FRONTED}:8080").denial == "deny_rule"
    assert (lab.f.connections, lab.front.connections) == ([], [443])

    guest.allow("0.0.0.0/0", deny=[LAB_RANGE], egress=ALLOW_WINS)
    assert guest.get(f"http://{F}").body == b"ok"
    assert guest.get(f"http://{INWARD['private']}").denial == "refused_range"
    assert lab.inside.connections == []


def test_name_servers_are_open_beside_a_name_but_never_past_the_operator(lab, guest):
    servers = {"name_servers": [F, LISTED, HOST]}
    guest.allow(A, egress=servers)
    assert guest.get(f"http://{F}").denial == "not_allowed"
    guest.allow(ALLOWED, egress=servers)
    assert guest.connect(F, 22).recv() == guest.connect(LISTED, 22).recv() == b"SSH-2.0-lab\r\n"
    assert guest.get(f"http://{HOST}").denial == "refused_range"
    assert guest.get(f"http://{HOST}:{API_PORT}").denial == "api_port"
    assert guest.dig(ALLOWED, "TXT", F).answer
    assert not guest.dig("data.example.org", "TXT", F, tcp=True).answer
    assert (lab.own.connections, lab.resolver.asked) == ([], [ALLOWED])
    with pytest.raises(InvalidRequestError, match=r"name_servers.*refused address"):
        guest.allow(ALLOWED, egress={"name_servers": [INWARD["private"]]})


def test_the_closest_header_rule_applies_alone_over_https_and_grants_nothing(lab, guest, stored):
    wide, narrow, exact = map(stored, ("wide", "narrow", "exact"))
    rules = [sets("*.com", wide), sets("*.example.com", narrow), sets("*.example.net", wide)]
    guest.allow(ALLOWED, FRONTED, header_rules=[*rules, sets(FRONTED, exact, narrow)])
    for url in (f"https://{ALLOWED}", f"http://{ALLOWED}", f"https://{FRONTED}"):
        assert guest.get(url, x_key="mine").body == b"ok"
    assert guest.get(f"https://{FORBIDDEN}").denial == "not_allowed"
    assert [each.header("x-key") for each in lab.a.requests] == ["narrow", "mine"]
    assert [each.header("x-key") for each in lab.front.requests] == ["exactnarrow"]
    assert lab.f.connections == []

    lab.reset()
    guest.allow("*", header_rules=[*rules, sets(FRONTED)])
    client = Http2(guest.connect(FORBIDDEN, 443, sni=FORBIDDEN, alpn=["h2"]))
    assert client.reply(client.open("/", FORBIDDEN)).status == 200
    untouched = guest.connect(FRONTED, 443, sni=FRONTED)
    assert (untouched.issuer, untouched.request("/", FRONTED).body) == ("lab", b"ok")
    assert [each.header("x-key") for each in lab.f.requests + lab.front.requests] == ["wide", None]


def test_a_header_s_secret_is_masked_rotates_and_keeps_to_its_hosts(lab, guest, stored):
    secret = stored("first-canary", hosts="*.example.com")
    guest.allow(ALLOWED, header_rules=[sets("*.example.com", secret)])
    lab.a.routes["*"] = answering(b"first-canary")
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    assert connection.request("/", ALLOWED).body == b"*" * 12
    secret.rotate("second-canary")
    connection.request("/", ALLOWED)
    lab.a.context = lab.stranger.context(ALLOWED)
    assert guest.get(f"https://{ALLOWED}").denial == "bad_certificate"
    assert [each.header("x-key") for each in lab.a.requests] == ["first-canary", "second-canary"]
    for policy in (
        {"header_rules": [sets("*.com", secret)]},
        {"header_rules": [sets(ALLOWED, secret, masked=False)]},
        {"egress_proxy": {"host": ALLOWED, "port": 1080, "username_reference_id": secret.id}},
    ):
        with pytest.raises(ForbiddenError):
            guest.allow(ALLOWED, **policy)


def test_what_is_allowed_goes_through_the_sandbox_s_proxy_or_nowhere(lab, guest, stored):
    lab.socks.login = ("user", "pass word")
    user, password = map(stored, lab.socks.login)
    proxy = SOCKS | {"username_reference_id": user.id, "password_reference_id": password.id}
    guest.allow(ALLOWED, f"{A}:22", egress_proxy=proxy, header_rules=[sets(ALLOWED, user)])
    assert guest.get(f"https://{ALLOWED}").body == guest.get(f"http://{ALLOWED}").body == b"ok"
    assert guest.connect(A, 22).recv() == b"SSH-2.0-lab\r\n"
    assert guest.get(f"https://{FORBIDDEN}").denial == "not_allowed"
    assert lab.socks.asked == [f"{ALLOWED}:443", f"{ALLOWED}:80", f"{A}:22"]
    assert lab.a.requests[0].header("x-key") == "user"

    lab.a.reset()
    password.rotate("wrong")
    assert guest.get(f"https://{ALLOWED}").denial == "proxy_refused"
    for broken, reason in (
        (SOCKS, "proxy_refused"),
        ({"host": F, "port": 22}, "proxy_refused"),
        ({"host": F, "port": 9}, "proxy_unusable"),
        ({"host": "absent.example.com", "port": 1080}, "proxy_unusable"),
    ):
        guest.allow(ALLOWED, egress_proxy=broken)
        assert guest.get(f"https://{ALLOWED}").denial == reason
    assert lab.a.connections == []


def test_a_proxy_is_no_way_into_the_refused_ranges(lab, guest):
    lab.resolver.zone["inward.example.com"] = [INWARD["private"]]
    guest.allow("*", "inward.example.com", egress_proxy={"host": LISTED, "port": 1080})
    assert guest.get(f"http://{ALLOWED}").body == b"ok"
    for host in (INWARD["private"], "inward.example.com", HOST):
        assert guest.get(f"http://{host}").denial == "refused_range"
    assert guest.get(f"http://{HOST}:{API_PORT}").denial == "api_port"
    assert lab.socks.asked == [f"{A}:80"]

    for host, port, why in (
        ("inward.example.com", 1080, b"refused address"),
        (HOST, 80, b"refused address"),
        ("api.example.com", API_PORT, b"own API"),
    ):
        guest.allow(ALLOWED, egress_proxy={"host": host, "port": port})
        reply = guest.get(f"http://{ALLOWED}")
        assert (reply.status, why in reply.body) == (403, True)
    assert (len(lab.socks.clients), lab.own.connections, lab.inside.connections) == (1, [], [])
    with pytest.raises(InvalidRequestError, match=r"egress_proxy.*refused address"):
        guest.allow(ALLOWED, egress_proxy={"host": INWARD["private"], "port": 1080})


def test_a_new_proxy_closes_the_connections_that_go_round_it(lab, guest):
    guest.allow(ALLOWED, f"{A}:5432")
    raw, kept_alive = guest.connect(A, 5432), guest.connect(ALLOWED, 80)
    assert (raw.send(b"x").recv(), kept_alive.request("/", ALLOWED).body) == (b"x", b"ok")
    guest.allow(ALLOWED, f"{A}:5432", egress_proxy=SOCKS)
    assert raw.drain() == kept_alive.drain() == [0, False]
    assert last_reason(guest) == "revoked"

    tunnelled = guest.connect(A, 5432)
    assert tunnelled.send(b"y").recv() == b"y"
    guest.allow(f"{A}:5432", egress_proxy=SOCKS)
    assert tunnelled.send(b"z").shut().until(b"bye") == b"zbye"


def test_the_sandbox_s_proxy_is_reached_through_the_operator_s(lab, make_lab_home):
    home = make_lab_home({"HTTPS_PROXY": f"http://user:p%40ss@{PROXY}:3128"}).start()
    guest = Guest(home.create(allow="*", network_policy={"egress_proxy": SOCKS}))
    assert guest.get(f"https://{ALLOWED}").body == b"ok"
    assert lab.proxy.lines == [f"CONNECT {PROXY}:1080"]
    # No rule names it, so the proxy gets the address that was vetted.
    assert (lab.socks.clients, lab.socks.asked) == ([PROXY], [f"{A}:443"])
