"""Handles one TCP connection from a guest."""

import asyncio
import re
import ssl
import struct
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from ipaddress import IPv4Address

from spacebox.gateway.dns import dns_server
from spacebox.gateway.http.exchange import Exchange, Route
from spacebox.gateway.http.http1 import GuestHttp1
from spacebox.gateway.http.http2 import PREFACE, Http2, Http2Stream
from spacebox.gateway.http.messages import Request
from spacebox.gateway.http.upstream import Upstream
from spacebox.gateway.policy import decisions
from spacebox.gateway.policy.decisions import Handling, Peer, Target
from spacebox.gateway.policy.errors import DeniedError, EgressError, MalformedError, internal_error
from spacebox.gateway.sandbox_state import PolicyChecks, SandboxState
from spacebox.gateway.transport.certificates import peek_server_name
from spacebox.gateway.transport.streams import Stream, TcpStream, TlsStream, splice
from spacebox.model.network.policy import WEB_PORTS
from spacebox.model.network.rules import Rule

_DNS_PORT = 53
_TLS_HANDSHAKE = b"\x16"
_METHOD_SO_FAR = re.compile(rb"[A-Za-z_-]{1,32}")
_FIRST_BYTES_SECONDS = 120
# How long a denied client gets to start speaking HTTP, so that we can send it the reason.
_DENIED_SECONDS = 3
# On these ports the client waits for a greeting, so there is no point in waiting for it.
_SERVER_SPEAKS_FIRST = (21, 22, 23, 25, 110, 143, 587, 3306)
_LINGER_SECONDS = 10


class Flow:
    def __init__(self, sandbox: SandboxState, tcp: TcpStream, dialled: Target) -> None:
        self._sandbox = sandbox
        self._tcp = tcp
        self._route = Route(sandbox, dialled, PolicyChecks())
        self._protocol = "tcp"
        self._proxy_settings = sandbox.proxy_settings

    @property
    def denied(self) -> bool:
        return isinstance(self._route.error, DeniedError)

    def is_revoked(self) -> bool:
        """Check the connection against a changed policy, and abort it if it is now denied."""
        try:
            self._route.checks.check()
        except EgressError as error:
            revoked = DeniedError("revoked", f"closed by a change of policy: {error.message}")
            self._sandbox.record_error(revoked, **self._route.where(self._protocol))
            self._tcp.abort()
            return True
        return False

    async def run(self) -> None:
        """Serve the connection. An unclean end resets it, so the guest can detect truncation."""
        try:
            with self._sandbox.connection():
                await self._serve_connection()
                await self._tcp.finish()
        except EgressError as error:
            self._route.error = self._route.error or error
        except OSError:
            pass
        except Exception as error:
            self._route.error, self._route.error_reported = internal_error(error), False
        finally:
            if self._route.error and not self._route.error_reported:
                self._sandbox.record_error(self._route.error, **self._route.where(self._protocol))
            self._tcp.abort()

    async def _serve_connection(self) -> None:
        route = self._route
        if route.dialled.port == _DNS_PORT:
            await self._serve_dns()
            return
        try:
            handling = self._admit()[1]
        except DeniedError as denial:
            route.error = denial
            await self._inspect()
            return
        with route.checks.registered(self._admit):
            await (self._tunnel(handling) if handling is Handling.RAW else self._inspect())

    def _admit(self) -> tuple[Rule, Handling]:
        route, rules = self._route, (self._sandbox.ruleset, self._sandbox.operator)
        self._check_address_is_current()
        rule, handling = decisions.admit(*rules, route.dialled)
        if self._proxy_settings != self._sandbox.proxy_settings:
            raise DeniedError("revoked", "the sandbox's proxy has changed")
        if route.claimed:
            rule, for_name = decisions.admit(*rules, route.claimed)
            handling = max(handling, for_name)
        return rule, handling

    def _check_address_is_current(self) -> None:
        """Deny an expired synthetic IP. A current one would have been replaced by its name."""
        address, operator = self._route.dialled.address, self._sandbox.operator
        if isinstance(address, IPv4Address) and self._sandbox.synthetic_ips.was_assigned(
            address, operator.synthetic_range
        ):
            message = (
                f"{address} stood for a name that is no longer among the sandbox's latest "
                f"{operator.max_names} (egress_max_names); look the name up again"
            )
            raise DeniedError("stale_address", message)

    async def _tunnel(self, handling: Handling) -> None:
        sandbox, route = self._sandbox, self._route
        peers: Sequence[Peer | None] = ()

        def approve(peer: Peer | None) -> None:
            decisions.check_peer(sandbox.ruleset, sandbox.operator, route.target, None, peer)

        def check() -> Rule:
            rule, needed = self._admit()
            if needed > handling:
                raise DeniedError("revoked", f"{route.target} must now be inspected")
            for peer in peers:
                approve(peer)
            return rule

        with route.checks.registered(check):
            try:
                connection = await sandbox.outbound_dialer.dial(route.target, approve)
            except DeniedError as denial:
                route.error = denial
            else:
                try:
                    peers = connection.peers
                    where = route.where(self._protocol)
                    sandbox.journal.record(verdict="allowed", rule=check().label, **where)
                    await splice(self._tcp, connection.stream)
                    return
                finally:
                    connection.stream.tcp.abort()
        await self._inspect()

    async def _inspect(self) -> None:
        try:
            async with asyncio.timeout(self._first_bytes_timeout()):
                start = await _peek(self._tcp)
        except TimeoutError:
            raise self._not_http() from None
        if start.startswith(_TLS_HANDSHAKE):
            await self._inspect_tls()
        elif start:
            await self._serve_http(self._tcp, start)

    def _first_bytes_timeout(self) -> float:
        port = self._route.dialled.port
        if port in _SERVER_SPEAKS_FIRST:
            return 0 if self._route.error else _DENIED_SECONDS
        if self._route.error and port not in WEB_PORTS:
            return _DENIED_SECONDS
        return _FIRST_BYTES_SECONDS

    async def _inspect_tls(self) -> None:
        route, self._protocol = self._route, "tls"
        server_name = await peek_server_name(self._tcp)
        if not route.error:
            route.claim(server_name)
            try:
                passthrough = self._admit()[1] < Handling.TERMINATED
                _check_server_name(server_name, route.target, required=passthrough)
            except DeniedError as denial:
                route.error = denial
            else:
                if passthrough:
                    await self._tunnel(Handling.BY_NAME)
                    return
        context = self._sandbox.authority.context_for(server_name or route.target.host)
        try:
            stream = await TlsStream(self._tcp, context, None).handshake()
            route.secure, self._protocol = True, "https"
            start = await _peek(stream)
        except ssl.SSLError as error:
            message = (
                f"the client refused the gateway's certificate for {route.target}; if it pins "
                "one, list the host in tls_interception_exemptions"
            )
            raise DeniedError("untrusted_gateway", message) from error
        if start:
            await self._serve_http(stream, start)

    def _not_http(self) -> DeniedError:
        message = f'{self._route.target} is allowed for HTTP alone; this needs protocol "tcp"'
        return DeniedError("not_http", message)

    async def _serve_http(self, stream: Stream, start: bytes) -> None:
        """Serve HTTP. The bytes decide the version: some clients offer h2, then speak HTTP/1.1."""
        method, space, _ = start.lstrip(b"\r\n").partition(b" ")
        if not (space and _METHOD_SO_FAR.fullmatch(method)):
            raise self._not_http()
        h2, secure = start.startswith(PREFACE[:4]), self._route.secure
        self._protocol = "https" if secure else "http"
        try:
            async with asyncio.TaskGroup() as tasks:
                with closing(Upstream(tasks, secure=secure, h2=h2)) as upstream:
                    await (self._serve_http2 if h2 else self._serve_http1)(stream, upstream)
        except ExceptionGroup as errors:
            error: Exception = errors
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise error from None
        # Closing with unread input would reset the connection, and could discard our response.
        stream.write_eof()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self._tcp.read():
                    pass

    async def _serve_http1(self, stream: Stream, upstream: Upstream) -> None:
        guest = GuestHttp1(stream)
        while True:
            exchange = Exchange(self._route, upstream, guest)
            try:
                if (request := await guest.next_request()) is None:
                    return
            except MalformedError as error:
                await exchange.refuse(error)
                return
            await exchange.run(request)
            if not guest.start_next():
                return

    async def _serve_http2(self, stream: Stream, upstream: Upstream) -> None:
        async def serve(request: Request, guest: Http2Stream) -> None:
            with suppress(OSError):
                await Exchange(self._route, upstream, guest).run(request)

        def begin(request: Request, guest: Http2Stream) -> None:
            cleanup = ExitStack()
            try:
                cleanup.enter_context(self._sandbox.connection())
            except DeniedError as denial:
                self._sandbox.record_error(denial, **self._route.where(self._protocol))
                guest.refuse()
                return
            cleanup.callback(guest.close)
            task = tasks.create_task(serve(request, guest))
            task.add_done_callback(lambda _: cleanup.close())
            guest.on_failure = task.cancel

        async with asyncio.TaskGroup() as tasks:
            await Http2(stream, b"", begin).run()

    async def _serve_dns(self) -> None:
        self._protocol, received = "dns", b""
        while data := await self._tcp.read():
            received += data
            while len(received) >= (end := 2 + int.from_bytes(received[:2])):
                query, received = received[2:end], received[end:]
                answer = await dns_server.respond(self._sandbox, query, datagram=False)
                if answer is None:
                    raise MalformedError("port 53 carries DNS queries alone")
                self._tcp.write(struct.pack(">H", len(answer)) + answer)
                await self._tcp.drain()


async def _peek(stream: Stream) -> bytes:
    """Return enough of the first bytes to identify the protocol, without consuming them."""
    start = await stream.read()
    while _METHOD_SO_FAR.fullmatch(start) and (more := await stream.read()):
        start += more
    stream.unread(start)
    return start


def _check_server_name(server_name: str | None, target: Target, *, required: bool) -> None:
    if server_name != target.host and (server_name or (required and not target.address)):
        message = (
            f"the TLS server name is {server_name or 'missing'}, but the connection is to {target}"
        )
        raise DeniedError("sni_mismatch", message)
