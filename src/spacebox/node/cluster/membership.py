"""A node's life in its cluster: join, serve while the lease holds, and join again."""

import asyncio
import itertools
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import TypeVar

import structlog

from spacebox.blobs.transfers import Transfers
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.model.audit import CredentialUse
from spacebox.model.cluster import Admission, NodeProfile, Registry, compatibility_key
from spacebox.model.errors import HostError, SpaceboxError, UnavailableError
from spacebox.model.ids import new_id
from spacebox.model.network import hostnames
from spacebox.model.node import Gauge
from spacebox.node.cluster.builder import SharedBuilder
from spacebox.node.cluster.fence import Fence, clock
from spacebox.node.cluster.fenced_lifecycle import OperationSerializer
from spacebox.node.cluster.generations import Generations
from spacebox.node.cluster.heartbeat import Heartbeat
from spacebox.node.cluster.rpc_handlers import RpcHandlers
from spacebox.node.cluster.storage_cache import StorageCache
from spacebox.node.host_assets import HostAssets
from spacebox.node.local import LocalNode, describe
from spacebox.node.network import gateway_process
from spacebox.node.network.credential_usage import CredentialUsage
from spacebox.node.sandbox import recovery
from spacebox.rpc import server
from spacebox.rpc.client import Peer
from spacebox.rpc.services import API, REGISTRY
from spacebox.rpc.tls import Identity
from spacebox.util.tasks import first_completed, with_timeout
from spacebox.util.vault import EnvVault

log = structlog.get_logger()

T = TypeVar("T")

_RETRY_SECONDS = 0.5
_JOIN_SECONDS = 15
_HEARTBEAT_SECONDS = 60
# We detach from the VMs this long before the fence freezes them, or that would look like a crash.
_DETACH_SECONDS = 0.5


class Membership:
    def __init__(
        self,
        paths: Paths,
        settings: Settings,
        host_assets: HostAssets,
        transfers: Transfers,
        key: bytes,
    ) -> None:
        self._handlers: RpcHandlers | None = None
        self._paths, self._settings, self._host_assets = paths, settings, host_assets
        self._transfers, self._credential_usage = transfers, CredentialUsage(paths.credential_usage)
        self._identity = us = Identity.of(key, "cluster")
        self._profile = _profile(paths, settings, host_assets)
        self._fence, self._generations = Fence(paths), Generations(paths)
        self._apis = [Peer(API, f"the API at {a}", a, us, us.root) for a in settings.cluster_join]
        self._rotation = itertools.cycle(self._apis)
        self._api = next(self._rotation)

    @property
    def serving(self) -> bool:
        return self._handlers is not None and self._handlers.has_policies.is_set()

    async def run(self) -> None:
        try:
            with files.locked(self._paths.home / "member.lock"):
                while True:
                    admission = await self._join()
                    reporting = self._credential_usage.keep_handing_over(self._record_uses)
                    await first_completed(self._renew(admission), self._serve(admission), reporting)
                    log.warning("this node's lease has lapsed, so its VMs are frozen")
        finally:
            for api in self._apis:
                await api.close()

    async def drain(self) -> None:
        """Wait until this node holds no sandbox's only copy, or the API has been away too long."""
        node_id = self._profile.info.id
        while self._fence.deadline > clock():
            with suppress(SpaceboxError):
                if not await self._ask(lambda api: api.leave(node_id), _JOIN_SECONDS):
                    await self._credential_usage.hand_over(self._record_uses)
                    return
            await asyncio.sleep(_RETRY_SECONDS)

    async def readings(self) -> list[Gauge]:
        serving = Gauge("spacebox_node_serving", "Whether it holds its lease.", self.serving)
        return [serving, *(await self._handlers.readings() if self._handlers else ())]

    async def _record_uses(self, uses: list[CredentialUse]) -> None:
        await self._ask(lambda api: api.record_uses(uses), _JOIN_SECONDS)

    async def _ask(self, ask: Callable[[Registry], Awaitable[T]], seconds: float) -> T:
        api = self._api
        try:
            return await with_timeout(ask(api.stub(REGISTRY)), seconds)
        except (TimeoutError, UnavailableError) as error:
            if self._api is api:
                self._api = next(self._rotation)
            if isinstance(error, TimeoutError):
                await api.reconnect()  # Behind one address, another replica may do better.
                raise UnavailableError(f"{api.name} is too slow to answer") from None
            raise

    async def _join(self) -> Admission:
        held = self._generations.on_disk()
        for attempt in itertools.count():
            asked = clock()
            try:
                admission = await self._ask(lambda a: a.join(self._profile, held), _JOIN_SECONDS)
                break
            except UnavailableError as error:
                if attempt % 60 == 0:
                    log.warning("waiting to join the cluster", why=error.message, **error.details)
                await asyncio.sleep(_RETRY_SECONDS)
        for sandbox_id in admission.strays:  # Before anything is thawed.
            place = self._paths.sandboxes / sandbox_id
            if sandbox_id in admission.orphans or recovery.must_keep(place):
                await recovery.set_aside(place, self._paths.orphans)
            else:
                await recovery.delete(place)
            self._generations.forget(sandbox_id)
        # Its rules may be stale. A new gateway lets nothing out until it has the current ones.
        if self._fence.deadline <= clock():
            await gateway_process.stop(self._paths.gateway)
        self._fence.extend(asked + admission.lease_seconds)
        return admission

    async def _renew(self, admission: Admission) -> None:
        """Returns once the lease is lost. It runs from when we asked, not from the answer."""
        seconds, node_id = admission.lease_seconds, self._profile.info.id
        pause = seconds / 5
        while (left := self._fence.deadline - _DETACH_SECONDS - clock()) > 0:
            await asyncio.sleep(min(pause, left))
            asked, pause = clock(), min(_RETRY_SECONDS, seconds / 5)
            if (left := self._fence.deadline - _DETACH_SECONDS - asked) <= 0:
                return
            with suppress(SpaceboxError):
                if not await self._ask(lambda api: api.renew(node_id), min(left, seconds / 3)):
                    self._fence.extend(0)
                    return
                self._fence.extend(asked + seconds)
                pause = seconds / 5

    async def _serve(self, admission: Admission) -> None:
        paths, settings, node_id = self._paths, self._settings, self._profile.info.id
        vault = EnvVault(bytes.fromhex(admission.env_key))
        async with AsyncExitStack() as stack:
            node = await stack.enter_async_context(
                LocalNode.open(paths, self._host_assets, settings, admission.api_port, vault)
            )
            cache = StorageCache(paths, node, self._transfers)
            serializer = OperationSerializer(node, cache, self._generations)
            handlers = RpcHandlers(serializer, SharedBuilder(paths, node, cache))
            stack.push_async_callback(serializer.abandon)
            trust = admission.api_certificate.encode()
            await stack.enter_async_context(
                server.serving(
                    node_id, settings.cluster_listen, self._identity, trust, handlers.services
                )
            )
            log.info("serving", node=self._profile.name, address=self._profile.address)
            heartbeat = Heartbeat(serializer, handlers, settings, self._host_assets)
            self._handlers = handlers
            try:
                await heartbeat.run(
                    lambda held: self._ask(
                        lambda api: api.heartbeat(node_id, held), _HEARTBEAT_SECONDS
                    ),
                    admission.lease_seconds / 3,
                )
            finally:
                self._handlers = None


def _profile(paths: Paths, settings: Settings, host_assets: HostAssets) -> NodeProfile:
    """The id lives and dies with the home: a machine that was wiped is a new node."""
    if not paths.node_id.exists():
        if any(paths.sandboxes.glob("*")):
            raise HostError(f"{paths.home} holds a single server's sandboxes; use another home")
        files.write_atomic(paths.node_id, new_id("node").encode())
    info = replace(describe(host_assets, settings), id=paths.node_id.read_text().strip())
    host, port = hostnames.split_endpoint(settings.cluster_listen)
    host = socket.gethostname() if host in ("0.0.0.0", "::") else host
    return NodeProfile(
        info=info,
        name=settings.node_name or socket.gethostname(),
        address=settings.cluster_advertise or hostnames.join_authority(host, port),
        arch=host_assets.arch.name,
        vcpu=len(os.sched_getaffinity(0)),
        compatibility=compatibility_key(host_assets.runtime.compatibility),
    )
