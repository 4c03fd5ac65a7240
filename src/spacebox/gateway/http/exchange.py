"""Handles one HTTP exchange: checks, sanitizes and forwards the request, and redacts the reply."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from spacebox.gateway.http import credentials, sanitize
from spacebox.gateway.http.messages import Channel, End, ProtocolError, Request, Response, without
from spacebox.gateway.http.redact import RedactedBody, Redactor
from spacebox.gateway.http.upstream import Upstream
from spacebox.gateway.policy import decisions
from spacebox.gateway.policy.decisions import Peer, Target, Verb
from spacebox.gateway.policy.refusals import DeniedError, RefusalError, UpstreamError
from spacebox.gateway.sandbox_state import Conditions, SandboxState
from spacebox.gateway.transport.relay import splice
from spacebox.model.network.hostnames import as_address
from spacebox.model.network.rules import Rule

_REPEATABLE = (b"GET", b"HEAD", b"OPTIONS")


@dataclass
class Route:
    """The destination of one guest connection, and what we have learnt about it so far."""

    tenant: SandboxState
    dialled: Target
    conditions: Conditions
    # The name that a connection to a bare address asked for. We dial that name instead.
    claimed: Target | None = None
    secure: bool = False
    # An error found before the first request. Every request gets it as its response.
    refusal: RefusalError | None = None
    told: bool = False
    _settled: bool = False

    @property
    def target(self) -> Target:
        return self.claimed or self.dialled

    def claim(self, host: str | None) -> None:
        """Record the host that the guest asks for. Only the first claim on a connection counts."""
        if not self._settled and host and self.dialled.address and not as_address(host):
            self.claimed = Target(host, self.dialled.port)
        self._settled = True

    def where(self, protocol: str, verb: Verb | None = None) -> dict[str, Any]:
        """Return the journal fields that describe the destination."""
        host = self.tenant.labels.get(self.target.host, self.target.host)
        found = {"protocol": protocol, "host": host, "port": self.target.port}
        return found | {"method": verb.method, "path": verb.path} if verb else found


class Exchange:
    def __init__(self, route: Route, upstream: Upstream, guest: Channel) -> None:
        self._route = route
        self._tenant = route.tenant
        self._upstream = upstream
        self._guest = guest
        self._verb: Verb | None = None
        self._peers: Sequence[Peer | None] = ()
        self._used: set[str] = set()
        self._heard = self._answered = False

    async def run(self, request: Request) -> None:
        """Serve one request. Raises OSError if it fails after the response has started."""
        try:
            screened = sanitize.screen_request(request)
            self._verb = screened.verb
            if self._route.refusal:
                self._route.told = True
                raise self._route.refusal.with_traceback(None)
            self._route.claim(screened.claim)
            self._decide(screened)
            with self._route.conditions.upheld(lambda: self._decide(screened)):
                if not await self._attempt(screened):
                    await self._attempt(screened)
        except RefusalError as refusal:
            await self.refuse(refusal, head_only=request.method == b"HEAD")

    async def refuse(self, refusal: RefusalError, *, head_only: bool = False) -> None:
        self._tenant.record_refusal(refusal, **self._where())
        if self._answered:
            raise ProtocolError(refusal.message)
        # The message goes in the status line too, because many clients show only that.
        text = f"spacebox: {refusal.message}".encode(errors="replace")
        headers = [
            (b"Content-Type", b"text/plain; charset=utf-8"),
            (b"Content-Length", b"%d" % (len(text) + 1)),
            (b"X-Spacebox-Reason", refusal.reason.encode()),
        ]
        await self._guest.send(Response(refusal.status, headers, text, has_body=not head_only))
        if not head_only:
            await self._guest.send(text + b"\n")
            await self._guest.send(End())

    def _where(self) -> dict[str, Any]:
        return self._route.where("https" if self._route.secure else "http", self._verb)

    def _decide(self, screened: sanitize.Sanitized) -> tuple[Rule, Request, credentials.Injection]:
        route, grant, verb = self._route, self._tenant.grant, screened.verb
        target, request = route.target, screened.request
        if route.claimed:
            decisions.allow_request(grant.ruleset, route.dialled, verb)
        rule = decisions.allow_request(grant.ruleset, target, verb)
        authority = sanitize.authority_for(screened, target, secure=route.secure)
        injection = credentials.inject(grant, target, verb, request, secure=route.secure)
        if decisions.limits_methods(grant.ruleset, target):
            sanitize.refuse_method_override(request)
        if not self._used <= set(injection.rule_ids):
            raise DeniedError("revoked", f"a credential for {target} was withdrawn")
        for peer in self._peers:
            self._approve(peer)
        return rule, replace(request, authorities=[authority], headers=injection.headers), injection

    def _approve(self, peer: Peer | None) -> None:
        decisions.vet(
            self._tenant.ruleset, self._tenant.operator, self._route.target, self._verb, peer
        )

    async def _attempt(self, screened: sanitize.Sanitized) -> bool:
        """Forward the request. Returns False if a reused connection was stale: retry then."""
        first = not self._peers
        lease = await self._upstream.lease(self._tenant.way_out, self._route.target, self._approve)
        try:
            self._peers = lease.peers
            rule, request, injection = self._decide(screened)  # The policy may have changed.
            self._used = set(injection.rule_ids)
            allowed = {"verdict": "allowed", "rule": rule.label, "credentials": injection.rule_ids}
            self._tenant.journal.record(**allowed, **self._where())
            self._tenant.tally.count(injection.uses)
            await self._relay(screened, request, injection.secrets, lease.channel)
        except OSError as error:
            repeatable = screened.request.method in _REPEATABLE and not screened.request.has_body
            if first and lease.reused and repeatable and not self._heard:
                return False
            message = f"the exchange with {self._route.target} broke off: {error}"
            raise UpstreamError("broken", message) from error
        finally:
            self._guest.on_hang_up(None)
            self._upstream.release(lease)
        return True

    async def _relay(
        self,
        screened: sanitize.Sanitized,
        request: Request,
        secrets: tuple[bytes, ...],
        server: Channel,
    ) -> None:
        await server.send(request)
        if not request.has_body:
            if not screened.websocket:
                self._guest.on_hang_up(server.hang_up)
            await self._download(screened, secrets, server)
            return
        try:
            async with asyncio.TaskGroup() as tasks:
                uploading = tasks.create_task(self._upload(server))
                await self._download(screened, secrets, server)
                uploading.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _upload(self, server: Channel) -> None:
        while True:
            part = await self._guest.receive()
            if isinstance(part, End):
                part = End(without(sanitize.screen_fields(part.trailers), b"content-length"))
            try:
                await server.send(part)
            except OSError:
                return  # The server may have responded early. `_download` reports any error.
            if isinstance(part, End):
                self._guest.on_hang_up(server.hang_up)
                return

    async def _download(
        self, screened: sanitize.Sanitized, secrets: tuple[bytes, ...], server: Channel
    ) -> None:
        while True:
            response = await server.receive()
            assert isinstance(response, Response)
            self._heard = True
            head = sanitize.screen_response(response)
            body = RedactedBody(head, secrets) if secrets else None
            if response.status == 101:
                sanitize.check_switch(screened, response)
            self._answered = response.status == 101 or response.status >= 200
            await self._guest.send(body.head if body else head)
            if self._answered:
                break
        if response.status == 101:
            scrubber = Redactor(secrets, patient=False)
            await splice(self._guest.take_over(), server.take_over(), scrubber.feed)
        elif response.has_body:
            await self._pass_body(server, body)

    async def _pass_body(self, server: Channel, body: RedactedBody | None) -> None:
        while isinstance(part := await server.receive(), bytes):
            for piece in body.feed(part) if body else (part,):
                await self._guest.send(piece)
        assert isinstance(part, End)
        if body:
            await self._guest.send(body.finish())
            part = End(body.scrubber.mask_headers(part.trailers))
        with suppress(ConnectionResetError):  # The guest may close once it has the whole body.
            await self._guest.send(part)
