"""Opens outbound connections: resolves once, checks each address, and dials that same address."""

import asyncio
import os
import socket
import ssl
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from spacebox.gateway.dns.resolver import Resolver
from spacebox.gateway.http.http1 import ServerHttp1
from spacebox.gateway.http.messages import Request, Response
from spacebox.gateway.policy.decisions import Peer, Target
from spacebox.gateway.policy.errors import DeniedError, EgressError, UpstreamError
from spacebox.gateway.policy.operator import Operator, Proxy
from spacebox.gateway.transport.streams import Stream, TcpStream, TlsStream
from spacebox.model.network import addresses
from spacebox.model.network.hostnames import Address
from spacebox.util.http1 import Headers

_ADDRESSES_TRIED = 4
_CONNECT_SECONDS = 10
_HANDSHAKE_SECONDS = 30
# From linux/rtnetlink.h.
_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST, _RTA_DST = 24, 26, 1, 1
_LOCAL, _BROADCAST, _ANYCAST = 2, 3, 4
_TYPE_OFFSET = 23

Approve = Callable[[Peer | None], None]


@dataclass(frozen=True)
class Connection:
    stream: Stream
    # The addresses it may reach. Through a proxy: all that the name resolved to here, or [None].
    peers: Sequence[Peer | None]
    # Set if the stream ends at a proxy that takes whole requests. These headers are for the proxy.
    to_proxy: Headers | None = None


class Dialer:
    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.resolver = Resolver(operator)
        self._contexts: dict[bool, ssl.SSLContext] = {}

    async def dial(
        self, target: Target, approve: Approve, *, plain_http: bool = False
    ) -> Connection:
        if proxy := self.operator.proxy_for(target.host):
            return await self._dial_through_proxy(proxy, target, approve, plain_http)
        return await self._dial_directly(target, approve)

    async def secure(self, stream: Stream, target: Target, *, h2: bool) -> TlsStream:
        """Start TLS. The certificate is always verified against the name that was dialled."""
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                return await TlsStream(stream, self._context(h2), target.host).handshake()
        except BaseException as error:
            stream.tcp.abort()
            if isinstance(error, ssl.SSLCertVerificationError):
                message = f"the certificate of {target} is not trusted: {error.verify_message}"
                raise UpstreamError("bad_certificate", message) from error
            if isinstance(error, OSError):
                raise UpstreamError("tls_failed", f"TLS with {target} failed") from error
            raise

    async def approve_all(self, target: Target, approve: Approve) -> Sequence[Peer | None]:
        """Check every address of the target, since a proxy may use any. [None] if it has none."""
        found = [a for version in (4, 6) for a in await self._addresses(target, version, [])]
        peers: Sequence[Peer | None] = [Peer(each, _is_local(each)) for each in found]
        peers = peers or [None]
        for peer in peers:
            approve(peer)
        return peers

    async def _dial_directly(self, target: Target, approve: Approve) -> Connection:
        problems: list[EgressError] = []
        for version in (4, 6):
            for address in (await self._addresses(target, version, problems))[:_ADDRESSES_TRIED]:
                peer = Peer(address, _is_local(address))
                try:
                    approve(peer)
                    return Connection(await _connect(address, target), [peer])
                except (DeniedError, UpstreamError) as error:
                    problems.append(error)
        raise next(iter(problems), UpstreamError("no_such_host", f"{target.host} has no address"))

    async def _dial_through_proxy(
        self, proxy: Proxy, target: Target, approve: Approve, plain_http: bool
    ) -> Connection:
        """Dial through the operator's proxy. It gets the name: it may filter or resolve names."""
        peers = await self.approve_all(target, approve)
        at = Target(proxy.host, proxy.port)
        stream = (await self._dial_directly(at, lambda _: None)).stream
        if proxy.tls:
            stream = await self.secure(stream, at, h2=False)
        login: Headers = []
        if proxy.authorization:
            login.append((b"Proxy-Authorization", proxy.authorization.encode()))
        if peers[0] and target.host in self.operator.pins:
            target = Target(str(peers[0].address), target.port)
        elif plain_http:
            return Connection(stream, peers, login)
        try:
            return Connection(await _tunnel(ServerHttp1(stream, to_proxy=login), target), peers)
        except BaseException:
            stream.tcp.abort()
            raise

    async def _addresses(
        self, target: Target, version: int, problems: list[EgressError]
    ) -> list[Address]:
        if target.address:
            return [target.address] if target.address.version == version else []
        try:
            return await self.resolver.addresses(target.host, version)
        except UpstreamError as error:
            problems.append(error)
            return []

    def _context(self, h2: bool) -> ssl.SSLContext:
        if h2 not in self._contexts:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if self.operator.roots:
                context.load_verify_locations(cadata=self.operator.roots)
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            context.set_alpn_protocols(["h2", "http/1.1"] if h2 else ["http/1.1"])
            self._contexts[h2] = context
        return self._contexts[h2]


async def _connect(address: Address, target: Target) -> TcpStream:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    loop = asyncio.get_running_loop()
    try:
        with socket.socket(family) as connection:
            connection.setblocking(False)
            async with asyncio.timeout(_CONNECT_SECONDS):
                await loop.sock_connect(connection, (str(address), target.port))
            return await TcpStream.over(connection.dup())
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else "no answer"
        raise UpstreamError("unreachable", f"connecting to {target} failed: {cause}") from error


async def _tunnel(proxy: ServerHttp1, target: Target) -> Stream:
    answer = "no answer"
    with suppress(OSError):
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            where = str(target).encode()
            await proxy.send(Request(b"CONNECT", where, [where], [], has_body=False))
            if isinstance(response := await proxy.receive(), Response):
                if 200 <= response.status < 300:
                    return proxy.raw_stream()
                answer = f"status {response.status}"
    raise UpstreamError("proxy_refused", f"the operator's proxy gave {answer} for {target}")


def _is_local(address: Address) -> bool:
    """Ask the kernel whether an address belongs to this host. No packet is sent."""
    return any(map(_routes_to_us, (address, *addresses.embedded(address))))


def _routes_to_us(address: Address) -> bool:
    family, size = socket.AF_INET if address.version == 4 else socket.AF_INET6, len(address.packed)
    body = struct.pack("BB10xHH", family, size * 8, 4 + size, _RTA_DST) + address.packed
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHH8x", 16 + len(body), _RTM_GETROUTE, _NLM_F_REQUEST) + body)
        reply = kernel.recv(4096)
    routed = struct.unpack_from("4xH", reply)[0] == _RTM_NEWROUTE
    return routed and reply[_TYPE_OFFSET] in (_LOCAL, _BROADCAST, _ANYCAST)
