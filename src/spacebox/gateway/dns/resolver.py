"""Resolves names on the host. Only allowed names are ever passed to it."""

import ipaddress
import time

import dns.asyncresolver
import dns.exception
import dns.message
import dns.nameserver
import dns.rdatatype
import dns.resolver

from spacebox.gateway.policy.errors import UpstreamError
from spacebox.gateway.policy.operator import Operator
from spacebox.model.network.hostnames import Address

_TIMEOUT_SECONDS = 8
_CACHED_ANSWERS = 4096
_PAYLOAD_BYTES = 1232
_MAX_TTL, _MAX_NEGATIVE_TTL = 300, 10


class _BoundedCache(dns.resolver.LRUCache):
    """Limits answers' size and lifetime. dnspython keeps an empty one without an SOA for ever."""

    def put(self, key: dns.resolver.CacheKey, value: dns.resolver.Answer) -> None:
        response = value.response
        if (response.answer or response.authority) and len(response.wire or b"") <= _PAYLOAD_BYTES:
            longest = _MAX_TTL if value.rrset else _MAX_NEGATIVE_TTL
            value.expiration = min(value.expiration, time.time() + longest)
            super().put(key, value)


class Resolver:
    def __init__(self, operator: Operator) -> None:
        self._pins = operator.pins
        self._dns = dns.asyncresolver.Resolver(configure=False)
        self._dns.nameservers = [dns.nameserver.Do53Nameserver(*at) for at in operator.resolvers]
        self._dns.lifetime = _TIMEOUT_SECONDS
        self._dns.cache = _BoundedCache(_CACHED_ANSWERS)
        self._dns.use_edns(0, payload=_PAYLOAD_BYTES)

    async def query(self, name: str, kind: dns.rdatatype.RdataType) -> dns.message.Message:
        """Return the server's response, which may be NXDOMAIN. No search domain is added."""
        try:
            return (await self._dns.resolve(f"{name}.", kind, raise_on_no_answer=False)).response
        except dns.resolver.NXDOMAIN as error:
            response: dns.message.Message = next(iter(error.responses().values()))  # type: ignore[no-untyped-call]
            return response
        except (dns.exception.DNSException, OSError) as error:
            raise UpstreamError("dns_failed", f"the lookup of {name} failed") from error

    async def addresses(self, name: str, version: int) -> list[Address]:
        if name in self._pins:
            return [address for address in self._pins[name] if address.version == version]
        kind = dns.rdatatype.A if version == 4 else dns.rdatatype.AAAA
        answer = (await self.query(name, kind)).answer
        return [ipaddress.ip_address(r.address) for s in answer if s.rdtype == kind for r in s]
