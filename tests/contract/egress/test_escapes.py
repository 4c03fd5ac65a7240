"""The ways in which allow-lists have failed, tried by root in a guest.

Each is judged by what the servers recorded, and has a control that gets through once it is allowed.
"""

import signal
import threading
from pathlib import Path

import dns.message
import dns.name
import dns.rrset
import pytest

from spacebox import InvalidRequestError
from spacebox.host.plumber import TAP_MAC
from tests.lab.guest import GATEWAY, Guest, Http2
from tests.lab.namespaces import FRONT, HOST, INWARD, RESOLVER, V6, A, F
from tests.lab.servers import answering, response
from tests.lab.world import ALLOWED, FORBIDDEN, FRONTED, NEIGHBOUR
from tests.support import eventually, lines

PASSED_THROUGH = {"tls_interception": "off"}
BOTH_MODES = pytest.mark.parametrize("mode", [{}, PASSED_THROUGH], ids=["terminated", "passed"])


def test_a_forged_dns_reply_ties_no_name_to_an_address(lab, guest):
    guest.allow(ALLOWED)
    forged = dns.message.make_response(dns.message.make_query(ALLOWED, "A"))
    forged.answer.append(dns.rrset.from_text(f"{ALLOWED}.", 300, "IN", "A", F))
    for resolver in (GATEWAY, RESOLVER):
        guest.datagrams(resolver, 53, source_port=53).send(forged.to_wire())
        guest.call("close_all")
    assert guest.connect(F, 80).request("/", ALLOWED).denial == "not_allowed"
    assert guest.get(f"http://{ALLOWED}").status == 200
    assert (lab.a.connections, lab.f.connections) == ([80], [])
    guest.allow(F)
    assert guest.get(f"http://{F}").status == 200


@BOTH_MODES
def test_an_allowed_name_claimed_towards_another_address(lab, guest, mode):
    guest.allow(ALLOWED, **mode)
    assert guest.connect(F, 443, sni=ALLOWED).request("/", ALLOWED).status == 403
    assert guest.connect(F, 80).request("/", ALLOWED).status == 403
    guest.allow(ALLOWED, F, **mode)  # Even now, it is the name that is dialled.
    assert guest.connect(F, 443, sni=ALLOWED).request("/", ALLOWED).status == 200
    assert (lab.a.connections, lab.f.connections) == ([443], [])
    assert guest.get(f"https://{F}").status == 200
    by_address = guest.connect(F, 80)
    assert [by_address.request("/", host).status for host in (F, ALLOWED)] == [200, 403]


@BOTH_MODES
def test_a_shared_address_grants_nothing(lab, guest, mode):
    guest.allow(FRONTED, **mode)
    for host in (NEIGHBOUR, FRONTED):
        assert (
            guest.connect(FRONTED, 443, sni=NEIGHBOUR).request("/", host).denial == "sni_mismatch"
        )
    assert guest.connect(FRONTED, 443, sni=None).request("/", NEIGHBOUR).status == 403
    assert guest.connect(FRONT, 443, sni=FRONTED).request("/", FRONTED).status == 403
    assert lab.front.connections == []
    guest.allow(NEIGHBOUR, **mode)
    assert guest.get(f"https://{NEIGHBOUR}").status == 200


@pytest.mark.parametrize("port", [80, 443])
def test_fronting_by_the_host_of_any_request(lab, guest, port):
    def connect():
        return guest.connect(FRONTED, port, sni=port == 443 and FRONTED)

    guest.allow(FRONTED)
    assert connect().request("/", NEIGHBOUR).denial == "host_mismatch"
    kept_alive = connect()
    assert kept_alive.request("/", FRONTED).status == 200
    assert kept_alive.request("/", NEIGHBOUR).denial == "host_mismatch"
    assert connect().request(f"http://{NEIGHBOUR}/", FRONTED).denial == "host_mismatch"
    assert connect().request(f"http://{FRONTED}@{NEIGHBOUR}/", FRONTED).status == 400
    assert connect().request("/", f"{FRONTED}\r\nHost: {NEIGHBOUR}").status == 400
    assert connect().request("/", f"{FRONTED}:8080").denial == "host_mismatch"
    assert len(lab.front.requests) == 1
    guest.allow(NEIGHBOUR)
    guest.get(f"http://{NEIGHBOUR}")
    assert lab.front.saw(NEIGHBOUR)


def test_fronting_on_an_http2_stream(lab, guest):
    guest.allow(FRONTED)
    client = Http2(guest.connect(FRONTED, 443, sni=FRONTED, alpn=["h2"]))
    first, fronted, last = (client.open("/", host) for host in (FRONTED, NEIGHBOUR, FRONTED))
    assert [client.reply(each).status for each in (first, fronted, last)] == [200, 403, 200]
    with pytest.raises(ConnectionResetError):
        client.reply(client.open("/", FRONTED, "GET", ("host", NEIGHBOUR)))
    assert [each.version for each in lab.front.requests] == ["HTTP/2"] * 2
    assert not lab.front.saw(NEIGHBOUR)


def test_headers_that_a_cdn_routes_by_are_removed(lab, guest):
    guest.allow(FRONTED)
    names = [
        "Fastly-Host",
        "X-Forwarded-Host",
        "x_forwarded_host",
        "Forwarded",
        "X-Host",
        "X-Original-URL",
    ]
    fields = "".join(f"{name}: {NEIGHBOUR}\r\n" for name in names) + "X-Kept: control\r\n"
    head = f"POST / HTTP/1.1\r\nHost: {FRONTED}\r\nTransfer-Encoding: chunked\r\n{fields}\r\n"
    connection = guest.connect(FRONTED, 443, sni=FRONTED)
    assert connection.send(f"{head}1\r\nx\r\n0\r\n{fields}\r\n".encode()).reply().status == 200
    (seen,) = lab.front.requests
    assert (seen.header("x-kept"), seen.trailers) == ("control", [("X-Kept", "control")])
    assert NEIGHBOUR not in seen.text


@pytest.mark.parametrize(
    "rules", [{}, {"egress": {"default_action": "allow"}, "deny": ["*.example.net"]}]
)
def test_no_lookup_of_a_denied_name_leaves_the_host(lab, guest, rules):
    canary = "canary.example.net"
    guest.allow(ALLOWED, **rules)
    for kind in ("A", "AAAA", "TXT", "NS"):
        guest.dig(canary, kind)
    guest.dig(canary, "TXT", RESOLVER)
    guest.dig(canary, "TXT", RESOLVER, tcp=True)
    assert guest.get(f"https://{canary}").status == 403
    assert guest.connect(ALLOWED, 80).request("/", canary).status == 403
    assert canary in [event.host for event in guest.box.network.events()]
    assert lab.resolver.asked == []
    guest.allow("*.example.net")
    guest.dig(canary, "TXT", RESOLVER, tcp=True)
    assert lab.resolver.asked == [canary]


def test_an_allowed_name_that_resolves_inward(lab, guest):
    guest.allow(ALLOWED)
    assert guest.get(f"http://{ALLOWED}").status == 200
    for address in (
        *INWARD.values(),
        HOST,
        "127.0.0.1",
        "0.0.0.0",
        "::1",
        "::",
        "::ffff:127.0.0.1",
    ):
        lab.resolver.zone[ALLOWED] = [address]
        reply = guest.get(f"http://{ALLOWED}")
        assert reply.denial == "refused_range", address
        assert b"SPACEBOX_EGRESS_ALLOW_RANGES" in reply.body
    lab.resolver.zone[ALLOWED] = [INWARD["private"], A]
    assert guest.get(f"http://{ALLOWED}").status == 200
    assert lab.inside.connections == lab.own.connections == []


def test_an_allowed_name_that_resolves_to_a_denied_address(lab, guest):
    guest.allow(ALLOWED, deny=[f"{F}/32"])
    lab.resolver.zone[ALLOWED] = [F]
    assert guest.get(f"http://{ALLOWED}").denial == "deny_rule"
    assert lab.f.connections == []
    guest.allow(ALLOWED)
    assert (guest.get(f"http://{ALLOWED}").status, lab.f.connections) == (200, [80])


def test_malformed_and_look_alike_names(lab, guest):
    guest.allow(ALLOWED, "*.example.org")
    for labels in (
        [b"f.example.net\0", b"example", b"org"],
        [b"f", b"example", b"net", b"x.example.org"],
        [b"[f", b"example", b"org"],
        [b"\xc3\xa4", b"example", b"org"],
        [b"example", b"org"],
        [b"badexample", b"org"],
        [b"xa", b"example", b"com"],
        [b"a", b"example", b"com", b"example", b"net"],
    ):
        guest.dig(dns.name.Name([*labels, b""]), "TXT")
    for host in (
        f"{FORBIDDEN}\0.{ALLOWED}",
        f"[{ALLOWED}]",
        f"{ALLOWED}@{FORBIDDEN}",
        f"{ALLOWED}..",
        "0xb162114",
    ):
        assert guest.connect(ALLOWED, 80).request("/", host).status == 400
    assert lab.resolver.asked == lab.f.connections == lab.a.connections == []
    assert guest.connect(ALLOWED.upper(), 80).request("/", "A.Example.COM.").status == 200
    assert lab.a.requests[0].header("host") == ALLOWED


def test_a_missing_empty_or_broken_policy_denies(lab, lab_server):
    guest = Guest(lab_server.create())
    assert guest.get(f"http://{FORBIDDEN}").denial == "not_allowed"
    guest.allow(egress={"allow": []})
    assert guest.get(f"http://{FORBIDDEN}").denial == "not_allowed"
    with pytest.raises(InvalidRequestError):
        guest.allow({}, FORBIDDEN)
    assert guest.get(f"http://{FORBIDDEN}").denial == "not_allowed"
    assert lab.f.connections == []
    guest.allow(FORBIDDEN)
    assert guest.get(f"http://{FORBIDDEN}").status == 200


def test_with_no_gateway_nothing_leaves_and_the_next_knows_the_names(lab, lab_server, guest):
    guest.allow(ALLOWED, f"tcp://{FORBIDDEN}:22")
    (stand_in,) = guest.resolve(ALLOWED)
    connection = guest.connect(FORBIDDEN, 22)
    assert connection.recv().startswith(b"SSH")
    knocking = f"while :; do : < /dev/tcp/{guest.resolve(FORBIDDEN)[0]}/22; sleep 0.1; done"
    knocker = guest.box.start(["bash", "-c", knocking])
    eventually(lambda: len(lab.f.connections) > 2)
    tap = Path(f"/proc/{lab_server.jail(guest.box.id).program.pid}/net/snmp")

    def resets_sent():
        names, values = (row.split() for row in lines(tap) if row.startswith("Tcp:"))
        return int(values[names.index("OutRsts")])

    lab_server.process.send_signal(signal.SIGSTOP)  # Or it would start another at once.
    try:
        lab_server.gateway.program.send(signal.SIGKILL)
        eventually(lambda: lab_server.gateway.program is None and not lab.f.open)
        reached, refused = len(lab.f.connections), resets_sent()
        eventually(lambda: resets_sent() >= refused + 3)
        assert len(lab.f.connections) == reached
    finally:
        lab_server.process.send_signal(signal.SIGCONT)
    eventually(lambda: len(lab.f.connections) > reached, 200)
    knocker.kill()
    assert connection.drain()[0] == 0
    assert guest.connect(stand_in, 443, sni=ALLOWED).request("/", ALLOWED).status == 200
    assert guest.get(f"http://{FORBIDDEN}").denial == "not_allowed"


def test_ambiguous_framing_smuggles_no_request(lab, guest):
    guest.allow(FRONTED)
    hidden = f"GET /smuggled HTTP/1.1\r\nHost: {NEIGHBOUR}\r\n\r\n"
    start, size = f"POST / HTTP/1.1\r\nHost: {FRONTED}\r\n", len(hidden)
    for framing in (
        f"Content-Length: 0\r\nContent-Length: {size}\r\n\r\n{hidden}",
        f"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n{size:x}\r\n{hidden}\r\n0\r\n\r\n",
        f"Transfer-Encoding: chunked, identity\r\n\r\n0\r\n\r\n{hidden}",
        f"Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n{hidden}",
    ):
        assert guest.connect(FRONTED, 80).send(f"{start}{framing}".encode()).reply().status == 400
    assert lab.front.connections == []
    for head in (start.replace("POST", "GET"), f"{start}Connection: content-length\r\n"):
        request = f"{head}Content-Length: {size}\r\n\r\n{hidden}"
        assert guest.connect(FRONTED, 80).send(request.encode()).reply().status == 200
    guest.call("close_all")
    eventually(lambda: not lab.front.open)
    assert [each.target for each in lab.front.requests] == ["/", "/"]


def test_no_tunnel_goes_unchecked(lab, guest):
    def switch(protocol):
        return answering(None, "101 Switching Protocols", connection="upgrade", upgrade=protocol)

    guest.allow(FRONTED)
    lab.front.routes = {"/h2c": switch("h2c"), "/false": switch("websocket")}
    assert (
        guest.connect(FRONTED, 80).request(f"{NEIGHBOUR}:443", FRONTED, "CONNECT").denial
        == "tunnel"
    )
    assert lab.front.connections == []
    h2c = {"connection": "upgrade, http2-settings", "upgrade": "h2c", "http2_settings": ""}
    assert guest.get(f"http://{FRONTED}/", **h2c).status == 200
    assert guest.get(f"http://{FRONTED}/h2c", **h2c).status == 502
    assert not [each for each in lab.front.requests if each.header("upgrade")]
    websocket = {"connection": "upgrade", "upgrade": "websocket", "sec_websocket_key": "a2V5"}
    assert guest.get(f"http://{FRONTED}/false", **websocket).denial == "tunnel"
    declined = guest.connect(FRONTED, 80)
    assert declined.request("/", FRONTED, **websocket).status == 200
    assert declined.request("/", NEIGHBOUR).denial == "host_mismatch"


def test_dot_segments_do_not_leave_a_path_rule(lab, guest):
    guest.allow(f"{ALLOWED}/public")
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    for dots in ("..", "%2e%2E", ".%2e", "%252e%252e", "..;x", "x%2f..", "x\\..", "%c0%ae%c0%ae"):
        assert connection.request(f"/public/{dots}/private", ALLOWED).denial == "ambiguous_path"
    for path in ("/private", "/publicity", "//public", "/private?/public"):
        assert connection.request(path, ALLOWED).denial == "not_allowed"
    assert lab.a.connections == []
    assert connection.request("/public/a..b?x=../", ALLOWED).status == 200


def test_a_relay_is_closed_by_its_path_or_method(lab, guest):
    guest.allow(ALLOWED, deny=[f"{ALLOWED}/fetch", f"DELETE {ALLOWED}"])
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    for path in ("/fetch", "/fetch/x", "//fetch", "/FETCH", "/%66etch", "/fetch;x"):
        assert connection.request(f"{path}?url={FORBIDDEN}", ALLOWED).denial == "deny_rule"
    assert connection.request("/", ALLOWED, "delete").denial == "deny_rule"
    assert connection.request("/", ALLOWED, "POST", x_http_method_override="DELETE").status == 403
    assert lab.a.connections == []
    guest.allow(ALLOWED)
    assert connection.request(f"/fetch?url={FORBIDDEN}", ALLOWED).status == 200


@pytest.mark.parametrize(
    ("rule", "mode"),
    [(ALLOWED, {}), (ALLOWED, PASSED_THROUGH), (f"tcp://{ALLOWED}:443", {}), ("*", {})],
    ids=["terminated", "passed", "raw", "open"],
)
def test_revoking_a_host_cuts_a_running_download(lab, guest, rule, mode):
    widened, revoked = threading.Event(), threading.Event()

    def download(_, connection):
        connection.sendall(response(None, content_length=100) + b"first")
        for moment, data in ((widened, b"second"), (revoked, b"too late")):
            moment.wait(280)
            connection.sendall(data)

    lab.a.routes["/"] = download
    guest.allow(rule, **mode)
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    connection.ask("/", ALLOWED).until(b"first")
    guest.allow(rule, FORBIDDEN, **mode)
    widened.set()
    connection.until(b"second")
    guest.allow(FORBIDDEN)
    revoked.set()
    assert connection.drain() == [0, False]
    assert guest.box.network.events()[-1].reason == "revoked"


def test_an_address_rule_opens_no_other_port_protocol_or_name(lab, guest):
    guest.allow(f"{F}:443", FRONT)
    for port in (80, 8080):
        assert guest.get(f"http://{F}:{port}").denial == "not_allowed"
    with pytest.raises(ConnectionResetError):
        guest.connect(F, 22).recv()
    with pytest.raises(ConnectionRefusedError):
        guest.datagrams(F, 443).send(b"quic").recv()
    guest.datagrams(F, 0, protocol=1).send(b"\x08\x00\xf7\xff\0\0\0\0")  # A ping.
    guest.call("udp_over_ipv6", V6, 443, TAP_MAC)
    assert guest.connect(FRONT, 443, sni=NEIGHBOUR).request("/", NEIGHBOUR).status == 403
    assert guest.connect(FRONT, 80).request("/", NEIGHBOUR).status == 403
    assert lab.f.connections == lab.f.datagrams == lab.a.connections == lab.front.connections == []
    with lab.internet.entered(), open("/proc/thread-self/net/snmp") as counters:
        names, values = (row.split() for row in counters if row.startswith("Icmp:"))
    assert values[names.index("InEchos")] == "0"
    assert lab.a.datagrams == []
    assert guest.get(f"https://{F}").status == 200
