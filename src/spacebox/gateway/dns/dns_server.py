"""Answers a guest's DNS queries. Its packets are never forwarded: upstream queries are rebuilt."""

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rrset
from dns.rdatatype import RdataType, is_metatype, to_text

from spacebox.gateway.policy import decisions
from spacebox.gateway.policy.errors import DeniedError, EgressError, UpstreamError
from spacebox.gateway.sandbox_state import SandboxState
from spacebox.model.network import addresses, hostnames

_TTL = 60
_PAYLOAD_BYTES = 1232
_ONE_QUESTION = b"\0\1\0\0\0\0\0"
# Forwarded even under a restricting policy: mail and database clients find their servers by these.
_FORWARDED_TYPES = (RdataType.MX, RdataType.SRV, RdataType.TXT)
# Denied names also get an address, so the denial can be explained, but only while fewer than
# max_names / 4 names are stored. That way they never evict other names.
_DENIED_SHARE = 4


async def respond(sandbox: SandboxState, packet: bytes, *, datagram: bool) -> bytes | None:
    # One question and at most an OPT record: parsing thousands would hold up every sandbox.
    if len(packet) > _PAYLOAD_BYTES or packet[4:11] != _ONE_QUESTION or packet[11:12] > b"\1":
        return None
    try:
        query = dns.message.from_wire(packet)
    except dns.exception.DNSException:
        return None
    if query.flags & dns.flags.QR or not query.question:
        return None
    response = dns.message.make_response(
        query, recursion_available=True, our_payload=_PAYLOAD_BYTES
    )
    question = query.question[0]
    if (
        query.opcode() != dns.opcode.QUERY
        or question.rdclass != dns.rdataclass.IN
        or is_metatype(question.rdtype)
    ):
        response.set_rcode(dns.rcode.NOTIMP)
    else:
        await _decide(sandbox, question, response)
    size = min(max(query.payload, 512), _PAYLOAD_BYTES) if datagram else 65535
    return response.to_wire(max_size=size, prefer_truncation=True)


async def _decide(
    sandbox: SandboxState, question: dns.rrset.RRset, response: dns.message.Message
) -> None:
    name, kind = question.name.to_text(omit_final_dot=True), question.rdtype
    where = {"protocol": "dns", "host": name[:253], "method": to_text(kind)}
    try:
        where["host"] = name = hostnames.canonical_name(name)
    except ValueError:
        sandbox.record_error(DeniedError("malformed", "this is not a host name"), **where)
        response.set_rcode(dns.rcode.NXDOMAIN)
        return
    ruleset, operator = sandbox.ruleset, sandbox.operator
    if kind == RdataType.AAAA and decisions.needs_synthetic_ip(ruleset, operator, name):
        return  # Guests have only IPv4. The accompanying A query is the one recorded.
    try:
        rule = decisions.allow_lookup(ruleset, name)
        await _answer(sandbox, name, question, response)
        sandbox.journal.record(verdict="allowed", rule=rule.label, **where)
    except EgressError as error:
        sandbox.record_error(error, **where)
        denied = isinstance(error, DeniedError)
        limit = sandbox.operator.max_names // _DENIED_SHARE
        fits = sandbox.synthetic_ips.has_capacity_for(name, limit)
        if not (
            denied and kind == RdataType.A and fits and _add_synthetic_ip(sandbox, name, response)
        ):
            response.set_rcode(dns.rcode.REFUSED if denied else dns.rcode.SERVFAIL)


async def _answer(
    sandbox: SandboxState, name: str, question: dns.rrset.RRset, response: dns.message.Message
) -> None:
    kind, operator, resolver = question.rdtype, sandbox.operator, sandbox.dialer.resolver
    if kind == RdataType.A and await _needs_synthetic_ip(sandbox, name):
        if not _add_synthetic_ip(sandbox, name, response):
            message = "the sandbox has used up its 134 million addresses; create a new one"
            raise DeniedError("too_many_names", message)
        return
    if kind in (RdataType.A, RdataType.AAAA) and name in operator.pins:
        for address in await resolver.addresses(name, 4 if kind == RdataType.A else 6):
            rrset = dns.rrset.from_text(question.name, _TTL, "IN", kind, str(address))
            response.answer.append(rrset)
    elif not sandbox.ruleset.restricting or kind in _FORWARDED_TYPES:
        real = await resolver.query(name, kind)
        response.set_rcode(real.rcode())
        response.answer, response.authority = [*real.answer], [*real.authority]
    for rrset in response.answer:
        if rrset.rdtype == RdataType.A:
            for record in rrset:
                sandbox.label(record.address, name)


async def _needs_synthetic_ip(sandbox: SandboxState, name: str) -> bool:
    if decisions.needs_synthetic_ip(sandbox.ruleset, sandbox.operator, name):
        return True
    resolver = sandbox.dialer.resolver
    if found := await resolver.addresses(name, 4):
        # With a pin to loopback, say, the guest would connect to itself and get no explanation.
        return name in sandbox.operator.pins and any(map(addresses.refused_kind, found))
    try:
        return bool(await resolver.addresses(name, 6))  # We can reach IPv6; the guest can't.
    except UpstreamError:
        return False


def _add_synthetic_ip(sandbox: SandboxState, name: str, response: dns.message.Message) -> bool:
    pool, limit = sandbox.operator.synthetic_range, sandbox.operator.max_names
    if address := sandbox.synthetic_ips.address_for(name, pool, limit):
        owner = response.question[0].name
        response.answer.append(dns.rrset.from_text(owner, _TTL, "IN", "A", address))
    return bool(address)
