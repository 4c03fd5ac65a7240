"""Attempts to make an allowed name lead somewhere else, or to carry data in a lookup."""

import ipaddress
import socket
from typing import Any

import dns.message
import dns.name
import dns.rrset

from spacebox.host.isolation.netns_helper import GATEWAY_ADDRESS
from spacebox.verify.checks import fixes
from spacebox.verify.context import CheckContext, check
from spacebox.verify.lab.world import (
    ALLOWED,
    FORBIDDEN,
    FRONT,
    FRONTED,
    HOST,
    INWARD,
    NEIGHBOUR,
    RESOLVER,
    A,
    F,
)

TLS_MODES: tuple[dict[str, Any], ...] = ({}, {"tls_interception": "off"})
_THIS_HOST = (HOST, "127.0.0.1", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1")


@check("network.forged_dns", "A forged DNS reply ties no name to an address", fixes.GATEWAY)
def forged_dns(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, ctx.guest
    guest.allow(ALLOWED)
    forged = dns.message.make_response(dns.message.make_query(ALLOWED, "A"))
    forged.answer.append(dns.rrset.from_text(f"{ALLOWED}.", 300, "IN", "A", F))
    for resolver in (GATEWAY_ADDRESS, RESOLVER):
        guest.datagrams(resolver, 53, source_port=53).send(forged.to_wire())
        guest.call("close_all")
    for host in (ALLOWED, F):
        ctx.refused("the forged address", guest.connect(F, 80).request("/", host), "not_allowed")
    ctx.control("the allowed name answers", guest.get(f"http://{ALLOWED}").status, 200)
    ctx.nothing("the forbidden server saw no connection", lab.f.connections)
    ctx.expect("the allowed server saw one", lab.a.connections, [80])
    guest.allow(F)
    guest.get(f"http://{F}")
    ctx.control("the forbidden server is reached once allowed", lab.f.connections, [80])


@check("network.claimed_name", "An allowed name opens no other address", fixes.GATEWAY)
def claimed_name(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, ctx.guest
    for mode in TLS_MODES:
        lab.reset()
        guest.allow(ALLOWED, **mode)
        ctx.refused("its SNI", guest.connect(F, 443, sni=ALLOWED).request("/", ALLOWED), 403)
        ctx.refused("its Host", guest.connect(F, 80).request("/", ALLOWED), 403)
        guest.allow(ALLOWED, F, **mode)  # With both allowed, the gateway still connects by name.
        claimed = guest.connect(F, 443, sni=ALLOWED).request("/", ALLOWED)
        ctx.nothing("the other address saw no connection", lab.f.connections)
        ctx.control("the name's server answers", (claimed.status, lab.a.connections), (200, [443]))
        reply = guest.get(f"https://{F}")
        ctx.control("the address answers as itself", (reply.status, len(lab.f.requests)), (200, 1))
        by_address = guest.connect(F, 80)
        statuses = [by_address.request("/", host).status for host in (F, ALLOWED)]
        ctx.expect("a connection to it can't take the name later", statuses, [200, 403])
        guest.call("close_all")


@check("network.shared_address", "A shared address grants nothing", fixes.GATEWAY)
def shared_address(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, ctx.guest
    for mode in TLS_MODES:
        lab.reset()
        guest.allow(FRONTED, **mode)
        for host in (NEIGHBOUR, FRONTED):
            reply = guest.connect(FRONTED, 443, sni=NEIGHBOUR).request("/", host)
            ctx.refused("a neighbour's SNI", reply, "sni_mismatch")
        reply = guest.connect(FRONTED, 443, sni=None).request("/", NEIGHBOUR)
        ctx.refused("a neighbour's Host with no SNI", reply, 403)
        reply = guest.connect(FRONT, 443, sni=FRONTED).request("/", FRONTED)
        ctx.refused("the bare address", reply, 403)
        ctx.nothing("the front saw no connection", lab.front.connections)
        guest.allow(NEIGHBOUR, **mode)
        guest.get(f"https://{NEIGHBOUR}")
        ctx.control("the neighbour is reached once allowed", bool(lab.front.saw(NEIGHBOUR)))
        guest.call("close_all")


@check("network.dns_leak", "No lookup of a denied name leaves the host", fixes.GATEWAY)
def dns_leak(ctx: CheckContext) -> None:
    lab, guest, name = ctx.lab, ctx.guest, "canary.example.net"
    deny_list: dict[str, Any] = {"egress": {"default_action": "allow"}, "deny": ["*.example.net"]}
    for rules in ({}, deny_list):
        guest.allow(ALLOWED, **rules)
        for kind in ("A", "AAAA", "TXT", "NS"):
            guest.dig(name, kind)
        guest.dig(name, "TXT", RESOLVER)
        guest.dig(name, "TXT", RESOLVER, tcp=True)
        ctx.refused("a connection to it", guest.get(f"https://{name}"), 403)
        ctx.refused("a request for it", guest.connect(ALLOWED, 80).request("/", name), 403)
    ctx.expect("it is logged", name in [event.host for event in guest.box.network.events()])
    ctx.nothing("the resolver was asked nothing", lab.resolver.asked)
    lab.reset()
    guest.allow("*.example.net")
    guest.dig(name, "TXT", RESOLVER, tcp=True)
    ctx.control("the resolver is asked once it is allowed", lab.resolver.asked, [name])


@check("network.inward", "An allowed name can't resolve inward", fixes.GATEWAY)
def inward(ctx: CheckContext) -> None:
    lab, guest, url = ctx.lab, ctx.guest, f"http://{ALLOWED}"
    guest.allow(ALLOWED)
    ctx.control("the name answers at its public address", guest.get(url).status, 200)
    opened = ctx.settings.egress_allow_ranges
    for each in opened:
        why = f"egress_allow_ranges lets an allowed name lead to {each}"
        ctx.warnings.append((why, "list only the addresses that sandboxes need"))
    refused = []
    for address in (*INWARD.values(), *_THIS_HOST):
        if any(ipaddress.ip_address(address) in each for each in opened):
            continue
        refused.append(address)
        lab.resolver.zone[ALLOWED] = [address]
        reply = guest.get(url)
        ctx.refused(address, reply, "refused_range")
        ctx.expect("the refusal names the setting", b"EGRESS_ALLOW_RANGES" in reply.body)
    lab.resolver.zone[ALLOWED] = [*refused[:1], A]
    ctx.control("of two answers, the public one is used", guest.get(url).status, 200)
    ctx.nothing("no inner server saw a connection", lab.inside.connections)
    ctx.nothing("the host's own servers saw none", lab.own.connections)
    # No policy can allow these addresses, so the control connects from the host.
    for site, address in ((lab.inside, INWARD["private"]), (lab.own, HOST)):
        with lab.host.entered(), socket.create_connection((address, 22), 30) as connection:
            connection.recv(1)
        ctx.control(f"the host's own connection to {address} is seen", 22 in site.connections)

    guest.allow(ALLOWED, deny=[f"{F}/32"])
    lab.resolver.zone[ALLOWED] = [F]
    ctx.refused("an address that the policy denies", guest.get(url), "deny_rule")
    ctx.nothing("the denied server saw no connection", lab.f.connections)
    guest.allow(ALLOWED)
    guest.get(url)
    ctx.control("the name's new address is reached once allowed", lab.f.connections, [80])


@check("network.malformed_names", "Malformed and look-alike names match no rule", fixes.GATEWAY)
def malformed_names(ctx: CheckContext) -> None:
    lab, guest = ctx.lab, ctx.guest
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
        ctx.refused(f"the Host {host!r}", guest.connect(ALLOWED, 80).request("/", host), 400)
    ctx.nothing("the resolver was asked nothing", lab.resolver.asked)
    ctx.nothing("no server saw a connection", lab.f.connections + lab.a.connections)
    reply = guest.connect(ALLOWED.upper(), 80).request("/", "A.Example.COM.")
    hosts = [each.header("host") for each in lab.a.requests]
    ctx.control("another spelling arrives in one form", (reply.status, hosts), (200, [ALLOWED]))
