"""Keeps a gateway running, and holding the sockets and the policy of each VM on this host."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from spacebox.gateway import control_protocol
from spacebox.gateway.policy.operator import Operator
from spacebox.host.threads import in_launch_thread
from spacebox.model.errors import HostError, SpaceboxError, UnavailableError
from spacebox.model.network.rules import EgressConfig
from spacebox.model.network.traffic import Counters
from spacebox.node import metrics
from spacebox.node.network import gateway_process, traffic, trust
from spacebox.node.network.credential_usage import CredentialUsage
from spacebox.node.network.gateway_process import GatewayError, GatewayProcess, Link
from spacebox.runtime.base import NetworkNamespace
from spacebox.util.tasks import background_task, first_completed, with_timeout

log = structlog.get_logger()

SYNTHETIC_IPS = "names"
_CHECK_SECONDS = 15
# One that fails sooner may well fail again, so nobody is made to wait for its successor.
_SOUND_AFTER_SECONDS = 3
_RESTART_SECONDS = 0.5
_COUNTING_SECONDS = 2
# Waits in line as a sandbox's id does, for the totals of them all.
_ALL = "*"


@dataclass
class Sockets:
    """A namespace's listening sockets, if they were opened early. They can be taken once."""

    fds: list[int] = field(default_factory=list)

    def take(self) -> list[int]:
        taken, self.fds = self.fds, []
        return taken

    def close(self) -> None:
        for fd in self.take():
            os.close(fd)


@dataclass(frozen=True)
class _Attachment:
    directory: Path
    namespace: NetworkNamespace
    sockets: Sockets = field(default_factory=Sockets)

    @property
    def key(self) -> str:
        return f"{self.directory.name}/{self.namespace.id}"


class Network:
    """Callers say what should be. While `running` it is made so, again for each new gateway."""

    def __init__(
        self,
        process: GatewayProcess | None,
        operator: Operator | None,
        usage: CredentialUsage | None = None,
    ) -> None:
        """Without `process` and `operator`, guests have no network, and only policies are kept."""
        self._process = process
        self._operator = operator
        self._usage = usage
        # The gateway's totals, as far as the metrics have them.
        self._decisions: dict[str, int] = {}
        self._egress: dict[str, EgressConfig] = {}
        self._attachments: dict[str, _Attachment] = {}
        # By sandbox, what the gateway has: the key, and the config unless another server gave it.
        self._attached: dict[str, tuple[str, EgressConfig | None]] = {}
        self._waiting: dict[str, list[asyncio.Future[str | None]]] = {}
        self._wanted = asyncio.Event()
        self._counters: dict[str, Counters | None] = {}
        self._running = False

    @property
    def has_gateway(self) -> bool:
        return self._running

    def placeholders(self, sandbox_id: str) -> dict[str, str]:
        egress = self._egress.get(sandbox_id)
        return egress.ruleset.placeholders if egress else {}

    async def set_egress(self, sandbox_id: str, egress: EgressConfig) -> None:
        """Apply `egress`, unless a config that was read later has arrived before it."""
        if egress.as_of >= self._egress.get(sandbox_id, egress).as_of:
            self._egress[sandbox_id] = egress
        if sandbox_id in self._attachments:
            await self._settled(sandbox_id)  # Where that fails, nothing is connected.

    def adopt(self, directory: Path, namespace: NetworkNamespace) -> None:
        """Register an adopted instance, before `running`. A surviving gateway still serves it."""
        self._attachments[directory.name] = _Attachment(directory, namespace)

    async def prepare(self, namespace: NetworkNamespace) -> Sockets:
        """The slow part of `attach`, for a VM that waits in a pool."""
        if self._process is None:
            return Sockets()
        return Sockets(await asyncio.to_thread(namespace.listen))

    async def attach(
        self, directory: Path, namespace: NetworkNamespace, prepared: Sockets | None = None
    ) -> None:
        attachment = self._attachments[directory.name] = _Attachment(
            directory, namespace, prepared or Sockets()
        )
        with closing(attachment.sockets):
            problem = await self._settled(directory.name)
        if problem:
            raise UnavailableError(f"the sandbox could not be given its network: {problem}")

    async def detach(self, sandbox_id: str) -> None:
        if self._attachments.pop(sandbox_id, None):
            await self._settled(sandbox_id)

    async def forget(self, sandbox_id: str) -> None:
        await self.detach(sandbox_id)
        self._egress.pop(sandbox_id, None)
        self._counters.pop(sandbox_id, None)

    async def counters(self, sandbox_id: str) -> Counters | None:
        """Return a sandbox's traffic counters, or None if no gateway serves it now."""
        self._counters[sandbox_id] = None
        await self._settled(sandbox_id)
        return self._counters.get(sandbox_id)

    async def count_decisions(self) -> bool:
        """Bring the metrics up to date. False if the gateway does not answer in good time."""
        with suppress(TimeoutError):
            return self._running and not await with_timeout(self._settled(_ALL), _COUNTING_SECONDS)
        return False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """At the end the gateway serves on, unless it has nobody to serve."""
        if self._process is None:
            yield
            return
        self._running = True
        try:
            async with background_task(self._supervise(self._process)):
                yield
        finally:
            self._running = False
            self._release_all("the server is shutting down")
            if not self._attachments:
                await gateway_process.stop(self._process.directory)

    async def _supervise(self, process: GatewayProcess) -> None:
        while True:
            link, began = None, time.monotonic()
            try:
                link = await process.link()
                with closing(link.connection):
                    await self._keep_in_step(link)
            except (GatewayError, SpaceboxError, OSError) as error:
                said = await gateway_process.stop(process.directory)
                log.warning(
                    "the gateway is down, so guests have no network", why=str(error), said=said
                )
                if link is None or time.monotonic() - began < _SOUND_AFTER_SECONDS:
                    self._release_all(f"the gateway is down: {error}")
                    await asyncio.sleep(_RESTART_SECONDS)

    def _release_all(self, problem: str) -> None:
        while self._waiting:
            self._release(self._waiting.popitem()[1], problem)

    async def _settled(self, sandbox_id: str) -> str | None:
        """Wait until the gateway is in step for this sandbox, or known to be gone."""
        if not self._running:
            return None
        done: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(sandbox_id, []).append(done)
        self._wanted.set()
        return await done

    async def _keep_in_step(self, link: Link) -> None:
        async def ended() -> bool:
            await link.jail.wait()
            raise GatewayError("it has ended")

        assert self._operator
        await link.order(control_protocol.Configure(self._operator))
        report = await link.order(control_protocol.Report())
        keys, self._decisions = report.keys, report.decisions
        self._attached = {key.partition("/")[0]: (key, None) for key in keys}
        for sandbox_id in (*self._attached, *self._attachments):
            self._waiting.setdefault(sandbox_id, [])
        while True:
            while self._waiting:
                sandbox_id = next(iter(self._waiting))
                waiters = self._waiting.pop(sandbox_id)
                try:
                    problem = await self._reconcile(link, sandbox_id)
                except BaseException:
                    self._waiting.setdefault(sandbox_id, []).extend(waiters)
                    raise
                self._release(waiters, problem)
            self._wanted.clear()
            try:
                await with_timeout(first_completed(self._wanted.wait(), ended()), _CHECK_SECONDS)
            except TimeoutError:
                await self._count(link)

    async def _count(self, link: Link) -> None:
        before, self._decisions = (
            self._decisions,
            (await link.order(control_protocol.Report())).decisions,
        )
        metrics.count_decisions(before, self._decisions)

    async def _reconcile(self, link: Link, sandbox_id: str) -> str | None:
        if sandbox_id == _ALL:
            await self._count(link)
            return None
        attachment, egress = self._attachments.get(sandbox_id), self._egress.get(sandbox_id)
        key, held = self._attached.get(sandbox_id, (None, None))
        if key and (attachment is None or attachment.key != key):
            await link.order(control_protocol.Detach(key))
            del self._attached[sandbox_id]
            key = held = None
        if key and self._counters.get(sandbox_id, False) is None:
            self._counters[sandbox_id] = (await link.order(control_protocol.Count(key))).counters
        if attachment is None or egress is None or egress == held:
            return None
        if key:
            await link.order(control_protocol.Update(key, egress))
        elif problem := await _attach(link, attachment, egress, self._usage):
            log.warning("a sandbox has no network", sandbox_id=sandbox_id, why=problem)
            return problem
        self._attached[sandbox_id] = attachment.key, egress
        return None

    @staticmethod
    def _release(waiters: list[asyncio.Future[str | None]], problem: str | None) -> None:
        for waiter in waiters:
            with suppress(asyncio.InvalidStateError):
                waiter.set_result(problem)


async def _attach(
    link: Link, attachment: _Attachment, egress: EgressConfig, usage: CredentialUsage | None
) -> str | None:
    """We keep no copy of the sockets, so they close when the gateway dies."""
    with ExitStack() as stack:
        try:
            fds = attachment.sockets.take() or await in_launch_thread(attachment.namespace.listen)
            for fd in fds:
                stack.callback(os.close, fd)
            for name in (SYNTHETIC_IPS, traffic.JOURNAL):
                fds.append(os.open(attachment.directory / name, os.O_RDWR | os.O_CREAT, 0o600))
                stack.callback(os.close, fds[-1])
            if usage and egress.organization_id:
                fds.append(usage.begin(egress.organization_id, egress.user_id))
            else:  # An image's pull, which has no credentials.
                fds.append(os.open(os.devnull, os.O_WRONLY))
            stack.callback(os.close, fds[-1])
            authority = trust.authority_in(attachment.directory)
        except (HostError, OSError) as error:
            return str(error)
        return (
            await link.order(control_protocol.Attach(attachment.key, egress, authority), fds)
        ).problem
