"""A session with one repository, through the jailed client. Its replies are untrusted."""

import asyncio
import hashlib
import json
import os
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from spacebox.config.settings import Settings
from spacebox.gateway.records import journal
from spacebox.host.isolation import oneshot_jail, python_jail
from spacebox.host.isolation.cgroups import JailLimits
from spacebox.host.isolation.jail import Jailer
from spacebox.images import registry_client
from spacebox.images.oci import manifests
from spacebox.model.errors import (
    FailedPreconditionError,
    HostError,
    InvalidRequestError,
    UnavailableError,
)
from spacebox.model.network import hostnames
from spacebox.model.network.rules import EgressConfig, Rule, Ruleset
from spacebox.model.network.traffic import EgressEvent
from spacebox.model.sandbox.spec import MIB
from spacebox.model.templates.references import DIGEST, DOCKER_HUB, ImageReference, Login
from spacebox.node.network import traffic
from spacebox.node.network.manager import Network
from spacebox.node.pulls import failures
from spacebox.runtime.jailed import JailNamespace
from spacebox.util.tasks import uninterrupted, with_timeout

_REPLY_SECONDS = 120
_STALL_SECONDS = 300
_HUB_HOST = "registry-1.docker.io"
_LIMITS = JailLimits(2, 256 * MIB, 64, MIB)
_MANIFEST_TYPES = ", ".join(
    [
        *(f"application/vnd.oci.image.{kind}.v1+json" for kind in ("index", "manifest")),
        *(f"application/vnd.docker.distribution.manifest{x}.v2+json" for x in (".list", "")),
    ]
)


class _Head(BaseModel):
    status: int = 0
    digest: str = ""
    problem: Annotated[str, Field(max_length=65536)] = ""
    untrusted: bool = False


@dataclass(frozen=True)
class Session:
    """`reference` is the image as this registry, which may be a mirror, names it."""

    reference: ImageReference
    has_login: bool
    _control: socket.socket
    _jail: oneshot_jail.OneshotJail

    async def current_digest(self) -> str:
        """Ask by HEAD, which Docker Hub does not count as a pull."""
        path = f"manifests/{self.reference.digest or self.reference.tag}"
        async with self._request("HEAD", path, also=405) as (head, _):
            if head.status == 200 and DIGEST.fullmatch(self.reference.digest or head.digest):
                return self.reference.digest or head.digest
        content = hashlib.sha256()
        async for piece in self.download(path, manifests.MAX_DOCUMENT_BYTES):
            content.update(piece)
        return self.reference.digest or f"sha256:{content.hexdigest()}"

    async def download(self, path: str, max_bytes: int) -> AsyncGenerator[bytes, None]:
        async with self._request("GET", path) as (_, body):
            while True:
                try:
                    piece = await with_timeout(body.read(MIB), _STALL_SECONDS)
                except TimeoutError:
                    raise failures.stalled(self.reference, _STALL_SECONDS) from None
                if not piece:
                    return
                if (max_bytes := max_bytes - len(piece)) < 0:
                    raise InvalidRequestError(
                        f"{self.reference.registry} sent more than the image's manifest declares, "
                        "or a manifest of over 4 MiB"
                    )
                yield piece

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, *, also: int = 200
    ) -> AsyncIterator[tuple[_Head, asyncio.StreamReader]]:
        """Raises unless the status is 200 or `also`."""
        ours, theirs = socket.socketpair()
        with theirs:
            body, writer = await asyncio.open_unix_connection(sock=ours, limit=MIB)
            request = {"method": method, "path": path, "accept": _MANIFEST_TYPES}
            with suppress(ConnectionError):  # If it has ended, there will be no reply.
                socket.send_fds(self._control, [json.dumps(request).encode()], [theirs.fileno()])
        try:
            head = await self._head(body)
            if head.status not in (200, also):
                events = await self._gateway_events(wait=0 if head.status else 1)
                problem = oneshot_jail.one_line(head.problem[:400])
                raise failures.explain(
                    self.reference, self.has_login, head.status, problem, head.untrusted, events
                )
            yield head, body
        finally:
            writer.transport.abort()

    async def _gateway_events(self, wait: float) -> list[EgressEvent]:
        """The gateway records why it ended a connection just after it has done so."""
        directory, deadline = self._jail.jail.directory, time.monotonic() + wait
        events = await traffic.events(directory, 0, journal.EVENTS, 0)
        while time.monotonic() < deadline and all(each.verdict == "allowed" for each in events):
            after, left = events[-1].sequence if events else 0, deadline - time.monotonic()
            events += await traffic.events(directory, after, journal.EVENTS, left)
        return events

    async def _head(self, body: asyncio.StreamReader) -> _Head:
        try:
            return _Head.model_validate_json(await with_timeout(body.readline(), _REPLY_SECONDS))
        except TimeoutError:
            raise failures.stalled(self.reference, _REPLY_SECONDS) from None
        except (ValidationError, ValueError):
            output = oneshot_jail.one_line(self._jail.jail.console_tail()[-400:])
            raise UnavailableError(f"the registry client ended: {output}") from None


@dataclass(frozen=True)
class Registries:
    """`roots` is the PEM of what a registry's certificate must lead to."""

    jailer: Jailer
    network: Network
    settings: Settings
    roots: str

    def mirrors_of(self, reference: ImageReference) -> list[ImageReference]:
        found = []
        for mirror in self.settings.registry_mirrors.get(reference.registry, ()):
            registry, *prefix = mirror.split("/")
            repository = "/".join([*prefix, reference.repository])
            found.append(replace(reference, registry=registry, repository=repository))
        return found

    @asynccontextmanager
    async def session(
        self, reference: ImageReference, login: Login | None, work: Path, *, mirror: bool = False
    ) -> AsyncIterator[Session]:
        """The operator named each `mirror`, so one may be at a private address."""
        if not self.network.has_gateway:
            raise FailedPreconditionError(
                "this host has no gateway, so it can't pull; `spacebox doctor` gives the fix"
            )
        if login and ":" in login[0]:
            raise InvalidRequestError("a registry's user name can't have a colon")
        job = {
            "host": _HUB_HOST if reference.registry == DOCKER_HUB else reference.registry,
            "repository": reference.repository,
            "insecure": reference.registry in self.settings.insecure_registries,
            "login": login,
            "roots": self.roots,
        }
        private = [*self.settings.private_registries, *([reference.registry] if mirror else [])]
        registries = tuple(map(hostnames.split_authority, private))
        rules = Ruleset((Rule(True, "pull"),), False, intercept=False, registries=registries)
        async with AsyncExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
            held, holder = os.pipe()
            stack.callback(os.close, held)
            hold = stack.enter_context(open(holder, "wb"))  # noqa: SIM115
            place = oneshot_jail.new_name_and_directory(work, "pull")
            spec = replace(
                python_jail.jail_spec(*place, registry_client.__name__, _LIMITS),
                contents={
                    registry_client.JOB: json.dumps(job).encode(),
                    "/etc/resolv.conf": b"nameserver 127.0.0.1\noptions timeout:10\n",
                },
                fds={registry_client.CONTROL_FD: theirs.fileno()},
                network="gated",
                block_fd=held,
            )
            running = await stack.enter_async_context(oneshot_jail.running(self.jailer, spec))
            theirs.close()
            if running.jail.program is None:
                raise HostError(f"the registry client did not start: {await running.result()}")
            stack.push_async_callback(lambda: uninterrupted(self.network.forget(spec.name)))
            await self.network.set_egress(spec.name, EgressConfig(rules))
            await self.network.attach(spec.directory, JailNamespace(running.jail))
            hold.close()
            yield Session(reference, login is not None, ours, running)
