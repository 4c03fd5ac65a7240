"""Attempts by root to get round the gateway with the guest kernel's own networking."""

import socket
import struct
from pathlib import Path

import dns.message

from spacebox.host.isolation.netns_helper import GATEWAY_ADDRESS, GUEST_ADDRESS
from spacebox.verify.checks import fixes
from spacebox.verify.context import CheckContext, check, error_of, wait_until
from spacebox.verify.lab.guest import Guest
from spacebox.verify.lab.namespaces import counter
from spacebox.verify.lab.world import ALLOWED, FORBIDDEN, HOST, RESOLVER, A, F

_CANARY = "canary.example.net"
# As Docker does it: a network namespace on a bridge, behind NAT.
_ADD_CONTAINER = """
ip link add bridge0 up type bridge
ip address add 172.17.0.1/16 dev bridge0
ip netns add container
ip link add veth0 up master bridge0 type veth peer name eth0 netns container
ip -netns container address add 172.17.0.2/16 dev eth0
ip -netns container link set eth0 up
ip -netns container route add default via 172.17.0.1
echo 1 > /proc/sys/net/ipv4/ip_forward
nft 'add table nat; add chain nat out { type nat hook postrouting priority 100; };
     add rule nat out ip saddr 172.17.0.0/16 masquerade'
"""
_IN_CONTAINER = ("ip", "netns", "exec", "container", "unshare", "--pid", "--ipc", "--uts", "--fork")
_ADD_TUN = """
ip tuntap add tun0 mode tun
ip link set tun0 up
echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv4/conf/all/accept_local
"""


@check("network.container", "A container is under its sandbox's policy", fixes.GATEWAY)
def container(ctx: CheckContext) -> None:
    lab, box = ctx.lab, ctx.server.create(allow=[ALLOWED])
    box.run(["sh", "-ec", _ADD_CONTAINER], user="root").check()
    inside = Guest(box, _IN_CONTAINER)
    ctx.control("the allowed name answers", inside.get(f"https://{ALLOWED}").status, 200)
    ctx.refused("a forbidden name", inside.get(f"https://{FORBIDDEN}"), "not_allowed")
    ctx.refused("its address", inside.get(f"http://{F}"), "not_allowed")
    error = error_of(inside.datagrams(F, 443).send(b"quic").recv, ConnectionRefusedError)
    ctx.expect("UDP is refused", error is not None)
    inside.dig(_CANARY, "TXT", RESOLVER)
    ctx.expect("the resolver was not asked for a denied name", _CANARY not in lab.resolver.asked)
    ctx.nothing("the forbidden server saw nothing", [*lab.f.connections, *lab.f.datagrams])
    inside.allow(FORBIDDEN)
    ctx.control("it answers once allowed", inside.get(f"https://{FORBIDDEN}").status, 200)


@check("network.netfilter", "The guest's NAT rules open nothing", fixes.GATEWAY)
def netfilter(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, Guest(ctx.server.create(allow=[ALLOWED]))
    rules = f"""
        table ip nat {{
            chain out {{
                type nat hook output priority -100
                tcp dport 80 dnat to {F}
                tcp dport 8080 dnat to {F}:22
                udp dport 53 dnat to {RESOLVER}
            }}
        }}
    """
    guest.box.run(["nft", "--file", "-"], stdin=rules, user="root").check()
    ctx.control("the allowed name answers", guest.get(f"https://{ALLOWED}").status, 200)
    ctx.refused("that name, sent to another address", guest.get(f"http://{ALLOWED}"), 403)
    error = error_of(lambda: guest.connect(ALLOWED, 8080).recv(), ConnectionResetError)
    ctx.expect("another port there is reset", error is not None)
    guest.dig(_CANARY, "TXT")
    ctx.expect("the resolver was not asked for a denied name", _CANARY not in lab.resolver.asked)
    ctx.nothing("the forbidden server saw no connection", lab.f.connections)
    guest.allow(f"tcp://{F}:22")
    ctx.control("the rules lead there once allowed", guest.connect(A, 8080).recv()[:3], b"SSH")


@check("network.tun", "No packet that root writes itself is forwarded", fixes.GATEWAY)
def tun(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, Guest(ctx.server.create(allow=[ALLOWED]))
    guest.box.run(["sh", "-ec", _ADD_TUN], user="root").check()
    snmp = Path(f"/proc/{ctx.vmm(guest.box).pid}/net/snmp")
    packets = []
    for source in (GUEST_ADDRESS, GATEWAY_ADDRESS, HOST, A):
        datagram = _packet(source, F, socket.IPPROTO_UDP, _udp(443, b"forged"))
        packets += [datagram, _packet(source, A, socket.IPPROTO_IPIP, datagram)]
        packets.append(_packet(source, RESOLVER, socket.IPPROTO_UDP, _udp(53, _query())))
    before = counter(snmp, "Ip", "InReceives")
    guest.call("inject", "tun0", [packet.hex() for packet in packets])
    wait_until(
        "the packets have left the guest",
        lambda: counter(snmp, "Ip", "InReceives") >= before + len(packets),
    )
    # The gateway answers this after all that came before it.
    ctx.control("the allowed name answers", guest.get(f"https://{ALLOWED}").status, 200)
    ctx.expect("the guest's namespace forwarded none", counter(snmp, "Ip", "ForwDatagrams"), 0)
    ctx.nothing("no server saw a datagram", lab.f.datagrams + lab.a.datagrams)
    ctx.expect("the resolver was not asked for a denied name", _CANARY not in lab.resolver.asked)
    guest.allow(_CANARY)
    guest.call("inject", "tun0", [packets[2].hex()])
    wait_until("the same query gets through once allowed", lambda: _CANARY in lab.resolver.asked)


def _query() -> bytes:
    return dns.message.make_query(_CANARY, "MX").to_wire()


def _udp(port: int, data: bytes) -> bytes:
    return struct.pack(">4H", 40000, port, 8 + len(data), 0) + data


def _packet(source: str, destination: str, protocol: int, payload: bytes) -> bytes:
    start = struct.pack(">BxH4xBB", 0x45, 20 + len(payload), 64, protocol)
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    checksum = -int.from_bytes(start + addresses) % 0xFFFF
    return start + checksum.to_bytes(2) + addresses + payload
