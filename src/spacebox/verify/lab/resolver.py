"""A name server that records what it is asked."""

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from spacebox.verify.lab.serving import serve_datagrams


class Resolver:
    def __init__(self, address: str, zone: dict[str, list[str]]) -> None:
        self._zone = zone
        self.reset()
        serve_datagrams(address, 53, self._answer)

    def reset(self) -> None:
        self.asked: list[str] = []
        # By name, its records: an address, or "TYPE text".
        self.zone = dict(self._zone)

    def _answer(self, packet: bytes) -> bytes:
        query = dns.message.from_wire(packet)
        question, reply = query.question[0], dns.message.make_response(query)
        name = question.name.to_text(omit_final_dot=True)
        self.asked.append(name)
        if name not in self.zone:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        for record in self.zone.get(name, []):
            kind, _, text = record.partition(" ")
            if not text:
                kind, text = "AAAA" if ":" in record else "A", record
            if dns.rdatatype.from_text(kind) == question.rdtype:
                reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", kind, text))
        return reply.to_wire()
