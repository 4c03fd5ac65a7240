"""Checks that missing or revoked rules deny traffic, and that nothing leaves without a gateway."""

import signal
import socket
import threading
from pathlib import Path
from typing import Any

from spacebox.host.isolation.netns_helper import TAP_MAC
from spacebox.model.errors import InvalidRequestError
from spacebox.verify.checks import fixes
from spacebox.verify.context import CheckContext, check, error_of, wait_until
from spacebox.verify.lab.guest import Guest
from spacebox.verify.lab.messages import Request, response
from spacebox.verify.lab.namespaces import counter
from spacebox.verify.lab.world import ALLOWED, FORBIDDEN, FRONT, NEIGHBOUR, V6, F, Lab

_PING = b"\x08\x00\xf7\xff\0\0\0\0"
_SERVER_WAIT_SECONDS = 280


@check("network.empty_policy", "A missing, empty or broken policy denies", fixes.GATEWAY)
def empty_policy(ctx: CheckContext) -> None:
    lab, guest, url = ctx.lab, Guest(ctx.server.create()), f"http://{FORBIDDEN}"
    ctx.refused("a request with no policy", guest.get(url), "not_allowed")
    guest.allow(egress={"allow": []})
    ctx.refused("a request with an empty one", guest.get(url), "not_allowed")
    error = error_of(lambda: guest.allow({}, FORBIDDEN), InvalidRequestError)
    ctx.expect("a broken one is not accepted", error is not None)
    ctx.refused("a request after that", guest.get(url), "not_allowed")
    ctx.nothing("the forbidden server saw no connection", lab.f.connections)
    guest.allow(FORBIDDEN)
    ctx.control("it answers once allowed", guest.get(url).status, 200)


@check("network.no_gateway", "With no gateway, nothing leaves", fixes.GATEWAY)
def no_gateway(ctx: CheckContext) -> None:
    site, guest, server = ctx.lab.f, ctx.guest, ctx.server.process
    guest.allow(f"tcp://{F}:22")
    connection = guest.connect(F, 22)
    ctx.control("the server answers while there is a gateway", connection.recv()[:3], b"SSH")
    connect_loop = f"while :; do : < /dev/tcp/{F}/22; sleep 0.1; done"
    client = guest.box.start(["bash", "-c", connect_loop])
    wait_until("the guest knocks again and again", lambda: len(site.connections) > 2)
    snmp, gateway = Path(f"/proc/{ctx.vmm(guest.box).pid}/net/snmp"), ctx.gateway()

    def attempts() -> int:
        return counter(snmp, "Tcp", "OutRsts") + len(site.connections)

    try:
        server.send_signal(signal.SIGSTOP)  # Otherwise it restarts the gateway at once.
        gateway.send(signal.SIGKILL)
        wait_until("the gateway is gone", lambda: not gateway.exists() and not site.open)
        reached, before = len(site.connections), attempts()
        wait_until("the guest has knocked three times more", lambda: attempts() >= before + 3)
        ctx.nothing("the server saw no connection meanwhile", site.connections[reached:])
    finally:
        server.send_signal(signal.SIGCONT)
    reached = len(site.connections)
    wait_until("the next gateway lets it through", lambda: len(site.connections) > reached)
    client.kill()
    ctx.expect("the open connection carried nothing more", connection.drain()[0], 0)


@check("network.revocation", "Revoking a host cuts its open connections", fixes.GATEWAY)
def revocation(ctx: CheckContext) -> None:
    _revoke_midway(ctx, "terminated TLS", ALLOWED)
    _revoke_midway(ctx, "passed-through TLS", ALLOWED, tls_interception="off")
    _revoke_midway(ctx, "raw TCP", f"tcp://{ALLOWED}:443")
    _revoke_midway(ctx, "an open policy", "*")


def _revoke_midway(ctx: CheckContext, kind: str, rule: str, **mode: Any) -> None:
    guest, widened, revoked = ctx.guest, threading.Event(), threading.Event()

    def download(_: Request, connection: socket.socket) -> bool:
        connection.sendall(response(None, content_length=100) + b"first")
        for moment, data in ((widened, b"second"), (revoked, b"too late")):
            moment.wait(_SERVER_WAIT_SECONDS)
            connection.sendall(data)
        return True

    ctx.lab.a.routes["/"] = download
    guest.allow(rule, **mode)
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    connection.ask("/", ALLOWED).until(b"first")
    guest.allow(rule, FORBIDDEN, **mode)
    widened.set()
    ctx.control(f"{kind}: a wider policy cuts nothing", connection.until(b"second"), b"second")
    guest.allow(FORBIDDEN)
    revoked.set()
    late, clean = connection.drain()
    ctx.expect(f"{kind}: no byte arrives after the revocation", late, 0)
    ctx.expect(f"{kind}: the download can't pass for whole", not clean)
    ctx.expect(f"{kind}: it is logged", guest.box.network.events()[-1].reason, "revoked")


@check("network.address_rules", "An address opens no other port or protocol", fixes.GATEWAY)
def address_rules(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, ctx.guest
    guest.allow(f"{F}:443", FRONT)
    pings = _pings(lab)
    for port in (80, 8080):
        ctx.refused(f"port {port}", guest.get(f"http://{F}:{port}"), "not_allowed")
    error = error_of(lambda: guest.connect(F, 22).recv(), ConnectionResetError)
    ctx.expect("port 22 is reset", error is not None)
    error = error_of(guest.datagrams(F, 443).send(b"quic").recv, ConnectionRefusedError)
    ctx.expect("UDP is refused", error is not None)
    guest.datagrams(F, 0, protocol=socket.IPPROTO_ICMP).send(_PING)
    guest.call("udp_over_ipv6", V6, 443, TAP_MAC)
    reply = guest.connect(FRONT, 443, sni=NEIGHBOUR).request("/", NEIGHBOUR)
    ctx.refused("a name's SNI at an allowed address", reply, 403)
    ctx.refused("its Host", guest.connect(FRONT, 80).request("/", NEIGHBOUR), 403)
    connections = lab.f.connections + lab.a.connections + lab.front.connections
    ctx.nothing("no server saw a connection", connections)
    ctx.nothing("none saw a datagram, by IPv4 or IPv6", lab.f.datagrams + lab.a.datagrams)
    ctx.expect("none saw a ping", _pings(lab) - pings, 0)
    ctx.control("the allowed port answers", guest.get(f"https://{F}").status, 200)
    # No policy can allow these packets, so the control sends them from the host.
    _send_from_the_host(lab, F, socket.SOCK_DGRAM, 0, b"control")
    _send_from_the_host(lab, V6, socket.SOCK_DGRAM, 0, b"control")
    _send_from_the_host(lab, F, socket.SOCK_RAW, socket.IPPROTO_ICMP, _PING)
    seen = lab.f.datagrams[-1:], lab.a.datagrams[-1:], _pings(lab) > pings
    ctx.control("the host's datagrams and ping are seen", seen, ([b"control"], [b"control"], True))


def _pings(lab: Lab) -> int:
    with lab.internet.entered():
        return counter(Path("/proc/thread-self/net/snmp"), "Icmp", "InEchos")


def _send_from_the_host(lab: Lab, address: str, kind: int, protocol: int, data: bytes) -> None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with lab.host.entered(), socket.socket(family, kind, protocol) as endpoint:
        endpoint.settimeout(30)
        endpoint.sendto(data, (address, 443))
        endpoint.recv(100)
