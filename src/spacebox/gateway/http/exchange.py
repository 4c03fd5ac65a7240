"""Handles one HTTP exchange: checks, sanitizes and forwards the request, and redacts the reply."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from spacebox.gateway.http import credentials, sanitize
from spacebox.gateway.http.messages import Channel, End, ProtocolError, Request, Response
from spacebox.gateway.http.redact import RedactedBody, Redactor
from spacebox.gateway.http.upstream import Upstream
from spacebox.gateway.policy import decisions
from spacebox.gateway.policy.decisions import Peer, RequestLine, Target
from spacebox.gateway.policy.errors import DeniedError, EgressError, UpstreamError
from spacebox.gateway.sandbox_state import PolicyChecks, SandboxState
from spacebox.gateway.transport.streams import splice
from spacebox.model.network.hostnames import as_address
from spacebox.model.network.rules import Rule
from spacebox.util.http1 import without

_SAFE_METHODS = (b"GET", b"HEAD", b"OPTIONS")


@dataclass
class Route:
    """The destination of one guest connection, and what we have learnt about it so far."""

    sandbox: SandboxState
    dialled: Target
    checks: PolicyChecks
    # The name that a connection to a bare address asked for. We dial that name instead.
    claimed: Target | None = None
    secure: bool = False
    # An error found before the first request. Every request gets it as its response.
    error: EgressError | None = None
    error_reported: bool = False
    _claim_made: bool = False

    @property
    def target(self) -> Target:
        return self.claimed or self.dialled

    def claim(self, host: str | None) -> None:
        """Record the host that the guest asks for. Only the first claim on a connection counts."""
        if not self._claim_made and host and self.dialled.address and not as_address(host):
            self.claimed = Target(host, self.dialled.port)
        self._claim_made = True

    def where(self, protocol: str, request_line: RequestLine | None = None) -> dict[str, Any]:
        """Return the journal fields that describe the destination."""
        host = self.sandbox.labels.get(self.target.host, self.target.host)
        found = {"protocol": protocol, "host": host, "port": self.target.port}
        if request_line:
            found |= {"method": request_line.method, "path": request_line.path}
        return found


class Exchange:
    def __init__(self, route: Route, upstream: Upstream, guest: Channel) -> None:
        self._route = route
        self._sandbox = route.sandbox
        self._upstream = upstream
        self._guest = guest
        self._request_line: RequestLine | None = None
        self._peers: Sequence[Peer | None] = ()
        self._used: set[str] = set()
        self._server_responded = self._response_started = False

    async def run(self, request: Request) -> None:
        """Serve one request. Raises OSError if it fails after the response has started."""
        try:
            sanitized = sanitize.sanitize_request(request)
            self._request_line = sanitized.request_line
            if self._route.error:
                self._route.error_reported = True
                raise self._route.error.with_traceback(None)
            self._route.claim(sanitized.claim)
            self._decide(sanitized)
            with self._route.checks.registered(lambda: self._decide(sanitized)):
                if not await self._attempt(sanitized):
                    await self._attempt(sanitized)
        except EgressError as error:
            await self.refuse(error, head_only=request.method == b"HEAD")

    async def refuse(self, error: EgressError, *, head_only: bool = False) -> None:
        self._sandbox.record_error(error, **self._where())
        if self._response_started:
            raise ProtocolError(error.message)
        # The message goes in the status line too, because many clients show only that.
        text = f"spacebox: {error.message}".encode(errors="replace")
        headers = [
            (b"Content-Type", b"text/plain; charset=utf-8"),
            (b"Content-Length", b"%d" % (len(text) + 1)),
            (b"X-Spacebox-Reason", error.reason.encode()),
        ]
        await self._guest.send(Response(error.status, headers, text, has_body=not head_only))
        if not head_only:
            await self._guest.send(text + b"\n")
            await self._guest.send(End())

    def _where(self) -> dict[str, Any]:
        return self._route.where("https" if self._route.secure else "http", self._request_line)

    def _decide(self, sanitized: sanitize.Sanitized) -> tuple[Rule, Request, credentials.Injection]:
        route, egress, request_line = self._route, self._sandbox.egress, sanitized.request_line
        target, request = route.target, sanitized.request
        if route.claimed:
            decisions.allow_request(egress.ruleset, route.dialled, request_line)
        rule = decisions.allow_request(egress.ruleset, target, request_line)
        authority = sanitize.authority_for(sanitized, target, secure=route.secure)
        injection = credentials.inject(egress, target, request_line, request, secure=route.secure)
        if decisions.limits_methods(egress.ruleset, target):
            sanitize.refuse_method_override(request)
        if not self._used <= set(injection.rule_ids):
            raise DeniedError("revoked", f"a credential for {target} was withdrawn")
        for peer in self._peers:
            self._approve(peer)
        return rule, replace(request, authorities=[authority], headers=injection.headers), injection

    def _approve(self, peer: Peer | None) -> None:
        ruleset, operator = self._sandbox.ruleset, self._sandbox.operator
        decisions.check_peer(ruleset, operator, self._route.target, self._request_line, peer)

    async def _attempt(self, sanitized: sanitize.Sanitized) -> bool:
        """Forward the request. Returns False if a reused connection was stale: retry then."""
        first = not self._peers
        dialer = self._sandbox.outbound_dialer
        lease = await self._upstream.lease(dialer, self._route.target, self._approve)
        try:
            self._peers = lease.peers
            rule, request, injection = self._decide(sanitized)  # The policy may have changed.
            self._used = set(injection.rule_ids)
            allowed = {"verdict": "allowed", "rule": rule.label, "credentials": injection.rule_ids}
            self._sandbox.journal.record(**allowed, **self._where())
            self._sandbox.usage.count(injection.uses)
            await self._relay(sanitized, request, injection.secrets, lease.channel)
        except OSError as error:
            retryable = sanitized.request.method in _SAFE_METHODS and not sanitized.request.has_body
            if first and lease.reused and retryable and not self._server_responded:
                return False
            message = f"the exchange with {self._route.target} broke off: {error}"
            raise UpstreamError("broken", message) from error
        finally:
            self._guest.on_half_close(None)
            self._upstream.release(lease)
        return True

    async def _relay(
        self,
        sanitized: sanitize.Sanitized,
        request: Request,
        secrets: tuple[bytes, ...],
        server: Channel,
    ) -> None:
        await server.send(request)
        if not request.has_body:
            if not sanitized.websocket:
                self._guest.on_half_close(server.half_close)
            await self._download(sanitized, secrets, server)
            return
        try:
            async with asyncio.TaskGroup() as tasks:
                uploading = tasks.create_task(self._upload(server))
                await self._download(sanitized, secrets, server)
                uploading.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _upload(self, server: Channel) -> None:
        while True:
            part = await self._guest.receive()
            if isinstance(part, End):
                part = End(without(sanitize.sanitize_fields(part.trailers), b"content-length"))
            try:
                await server.send(part)
            except OSError:
                return  # The server may have responded early. `_download` reports any error.
            if isinstance(part, End):
                self._guest.on_half_close(server.half_close)
                return

    async def _download(
        self, sanitized: sanitize.Sanitized, secrets: tuple[bytes, ...], server: Channel
    ) -> None:
        while True:
            response = await server.receive()
            assert isinstance(response, Response)
            self._server_responded = True
            head = sanitize.sanitize_response(response)
            body = RedactedBody(head, secrets) if secrets else None
            if response.status == 101:
                sanitize.check_switch(sanitized, response)
            self._response_started = response.status == 101 or response.status >= 200
            await self._guest.send(body.head if body else head)
            if self._response_started:
                break
        if response.status == 101:
            redactor = Redactor(secrets, hold_back=False)
            await splice(self._guest.raw_stream(), server.raw_stream(), redactor.feed)
        elif response.has_body:
            await self._pass_body(server, body)

    async def _pass_body(self, server: Channel, body: RedactedBody | None) -> None:
        while isinstance(part := await server.receive(), bytes):
            for piece in body.feed(part) if body else (part,):
                await self._guest.send(piece)
        assert isinstance(part, End)
        if body:
            await self._guest.send(body.finish())
            part = End(body.redactor.mask_headers(part.trailers))
        with suppress(ConnectionResetError):  # The guest may close once it has the whole body.
            await self._guest.send(part)
