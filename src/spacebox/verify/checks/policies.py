"""Attempts on what a policy does not say, or no longer says, and on a gateway that is gone."""

import signal
import socket
import threading
from pathlib import Path
from typing import Any

from spacebox.host.isolation.netns_helper import TAP_MAC
from spacebox.model.errors import InvalidRequestError
from spacebox.verify.checks import fixes
from spacebox.verify.context import Bench, check, error_of, wait_until
from spacebox.verify.lab.guest import Guest
from spacebox.verify.lab.messages import Request, response
from spacebox.verify.lab.namespaces import counter
from spacebox.verify.lab.world import ALLOWED, FORBIDDEN, FRONT, NEIGHBOUR, V6, F, Lab

_PING = b"\x08\x00\xf7\xff\0\0\0\0"
_SERVER_PATIENCE_SECONDS = 280


@check("network.empty_policy", "A missing, empty or broken policy denies", fixes.GATEWAY)
def empty_policy(bench: Bench) -> None:
    lab, guest, url = bench.lab, Guest(bench.server.create()), f"http://{FORBIDDEN}"
    bench.refused("a request with no policy", guest.get(url), "not_allowed")
    guest.allow(egress={"allow": []})
    bench.refused("a request with an empty one", guest.get(url), "not_allowed")
    error = error_of(lambda: guest.allow({}, FORBIDDEN), InvalidRequestError)
    bench.expect("a broken one is not accepted", error is not None)
    bench.refused("a request after that", guest.get(url), "not_allowed")
    bench.nothing("the forbidden server saw no connection", lab.f.connections)
    guest.allow(FORBIDDEN)
    bench.control("it answers once allowed", guest.get(url).status, 200)


@check("network.no_gateway", "With no gateway, nothing leaves", fixes.GATEWAY)
def no_gateway(bench: Bench) -> None:
    site, guest, server = bench.lab.f, bench.guest, bench.server.process
    guest.allow(f"tcp://{F}:22")
    connection = guest.connect(F, 22)
    bench.control("the server answers while there is a gateway", connection.recv()[:3], b"SSH")
    knocking = f"while :; do : < /dev/tcp/{F}/22; sleep 0.1; done"
    knocker = guest.box.start(["bash", "-c", knocking])
    wait_until("the guest knocks again and again", lambda: len(site.connections) > 2)
    snmp, gateway = Path(f"/proc/{bench.vmm(guest.box).pid}/net/snmp"), bench.gateway()

    def knocks() -> int:
        return counter(snmp, "Tcp", "OutRsts") + len(site.connections)

    try:
        server.send_signal(signal.SIGSTOP)  # Or it would start another at once.
        gateway.send(signal.SIGKILL)
        wait_until("the gateway is gone", lambda: not gateway.exists() and not site.open)
        reached, before = len(site.connections), knocks()
        wait_until("the guest has knocked three times more", lambda: knocks() >= before + 3)
        bench.nothing("the server saw no connection meanwhile", site.connections[reached:])
    finally:
        server.send_signal(signal.SIGCONT)
    reached = len(site.connections)
    wait_until("the next gateway lets it through", lambda: len(site.connections) > reached)
    knocker.kill()
    bench.expect("the open connection carried nothing more", connection.drain()[0], 0)


@check("network.revocation", "Revoking a host cuts its open connections", fixes.GATEWAY)
def revocation(bench: Bench) -> None:
    _revoke_midway(bench, "terminated TLS", ALLOWED)
    _revoke_midway(bench, "passed-through TLS", ALLOWED, tls_interception="off")
    _revoke_midway(bench, "raw TCP", f"tcp://{ALLOWED}:443")
    _revoke_midway(bench, "an open policy", "*")


def _revoke_midway(bench: Bench, kind: str, rule: str, **mode: Any) -> None:
    guest, widened, revoked = bench.guest, threading.Event(), threading.Event()

    def download(_: Request, connection: socket.socket) -> bool:
        connection.sendall(response(None, content_length=100) + b"first")
        for moment, data in ((widened, b"second"), (revoked, b"too late")):
            moment.wait(_SERVER_PATIENCE_SECONDS)
            connection.sendall(data)
        return True

    bench.lab.a.routes["/"] = download
    guest.allow(rule, **mode)
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    connection.ask("/", ALLOWED).until(b"first")
    guest.allow(rule, FORBIDDEN, **mode)
    widened.set()
    bench.control(f"{kind}: a wider policy cuts nothing", connection.until(b"second"), b"second")
    guest.allow(FORBIDDEN)
    revoked.set()
    late, clean = connection.drain()
    bench.expect(f"{kind}: no byte arrives after the revocation", late, 0)
    bench.expect(f"{kind}: the download can't pass for whole", not clean)
    bench.expect(f"{kind}: it is logged", guest.box.network.events()[-1].reason, "revoked")


@check("network.address_rules", "An address opens no other port or protocol", fixes.GATEWAY)
def address_rules(bench: Bench) -> None:
    lab, guest = bench.lab, bench.guest
    guest.allow(f"{F}:443", FRONT)
    pings = _pings(lab)
    for port in (80, 8080):
        bench.refused(f"port {port}", guest.get(f"http://{F}:{port}"), "not_allowed")
    error = error_of(lambda: guest.connect(F, 22).recv(), ConnectionResetError)
    bench.expect("port 22 is reset", error is not None)
    error = error_of(guest.datagrams(F, 443).send(b"quic").recv, ConnectionRefusedError)
    bench.expect("UDP is refused", error is not None)
    guest.datagrams(F, 0, protocol=socket.IPPROTO_ICMP).send(_PING)
    guest.call("udp_over_ipv6", V6, 443, TAP_MAC)
    reply = guest.connect(FRONT, 443, sni=NEIGHBOUR).request("/", NEIGHBOUR)
    bench.refused("a name's SNI at an allowed address", reply, 403)
    bench.refused("its Host", guest.connect(FRONT, 80).request("/", NEIGHBOUR), 403)
    connections = lab.f.connections + lab.a.connections + lab.front.connections
    bench.nothing("no server saw a connection", connections)
    bench.nothing("none saw a datagram, by IPv4 or IPv6", lab.f.datagrams + lab.a.datagrams)
    bench.expect("none saw a ping", _pings(lab) - pings, 0)
    bench.control("the allowed port answers", guest.get(f"https://{F}").status, 200)
    # No policy lets these through, so the host shows that they would have been seen.
    _send_from_the_host(lab, F, socket.SOCK_DGRAM, 0, b"control")
    _send_from_the_host(lab, V6, socket.SOCK_DGRAM, 0, b"control")
    _send_from_the_host(lab, F, socket.SOCK_RAW, socket.IPPROTO_ICMP, _PING)
    seen = lab.f.datagrams[-1:], lab.a.datagrams[-1:], _pings(lab) > pings
    bench.control(
        "the host's datagrams and ping are seen", seen, ([b"control"], [b"control"], True)
    )


def _pings(lab: Lab) -> int:
    with lab.internet.entered():
        return counter(Path("/proc/thread-self/net/snmp"), "Icmp", "InEchos")


def _send_from_the_host(lab: Lab, address: str, kind: int, protocol: int, data: bytes) -> None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with lab.host.entered(), socket.socket(family, kind, protocol) as endpoint:
        endpoint.settimeout(30)
        endpoint.sendto(data, (address, 443))
        endpoint.recv(100)
