"""Tells the API what this node holds, and does what it handlers."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from spacebox.config.settings import Settings
from spacebox.model.cluster import HeartbeatReply, Inventory
from spacebox.model.errors import CapacityError, SpaceboxError
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.spec import MIB, PoolSpec
from spacebox.model.templates import built_in
from spacebox.node.cluster.fenced_lifecycle import OperationSerializer
from spacebox.node.cluster.rpc_handlers import RpcHandlers
from spacebox.node.host_assets import HostAssets
from spacebox.util.tasks import with_timeout

log = structlog.get_logger()

_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Heartbeat:
    serializer: OperationSerializer
    handlers: RpcHandlers
    settings: Settings
    host_assets: HostAssets
    _pools: asyncio.Queue[list[PoolSpec]] = field(default_factory=lambda: asyncio.Queue(1))

    async def run(
        self, submit: Callable[[Inventory], Awaitable[HeartbeatReply]], every: float
    ) -> None:
        """At once, too, when a sandbox's state changes unasked."""
        due = asyncio.Event()

        async def follow_changes() -> None:
            async for _ in self.serializer.node.changes():
                due.set()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(follow_changes())
            tasks.create_task(self._keep_pools())
            while True:
                due.clear()
                try:
                    inventory = await self._inventory()
                    await self._obey(inventory, await submit(inventory))
                    self.handlers.has_policies.set()
                except (SpaceboxError, OSError) as error:
                    log.warning("an audit is held up", why=str(error))
                with suppress(TimeoutError):
                    await with_timeout(due.wait(), _RETRY_SECONDS if self._is_fresh else every)

    @property
    def _is_fresh(self) -> bool:
        return not self.handlers.has_policies.is_set()

    async def _inventory(self) -> Inventory:
        node, cache, crowded = self.serializer.node, self.serializer.cache, False
        try:
            await node.check_room(self.settings.default_shape)
        except CapacityError:
            crowded = True
        asleep = (State.SUSPENDED, State.STOPPED)
        sleeping = {each.id for each in await node.reports() if each.state in asleep}
        surplus = await cache.trim(self.settings.node_cache_mib * MIB, sleeping)
        ours = [
            n for n in (built_in.SEED, *built_in.ON_DEMAND) if self.host_assets.assets.template(n)
        ]
        reports = await self.handlers.reports()
        return Inventory(
            reports=reports,
            snapshots=cache.snapshots,
            templates=ours + cache.releases,
            surplus=surplus,
            crowded=crowded,
            fresh=self._is_fresh,
            volumes=cache.volumes,
        )

    async def _obey(self, inventory: Inventory, reply: HeartbeatReply) -> None:
        for report in inventory.reports:
            if report.id in reply.strays:
                await self.serializer.evict(report.id, report.generation)
            elif report.id in reply.orphans:
                try:
                    await self.serializer.set_aside(report.id, report.generation)
                except (SpaceboxError, OSError) as error:  # The next audit tries again.
                    log.warning(
                        "could not set a sandbox aside", sandbox_id=report.id, why=str(error)
                    )
        await self.serializer.forget_departed()
        await self.serializer.cache.drop(reply.snapshots + reply.templates + reply.volumes)
        with suppress(asyncio.QueueFull):
            self._pools.put_nowait(reply.pools)

    async def _keep_pools(self) -> None:
        """Apart from the audits, since a pool's release may take long to fetch."""
        while True:
            usable = []
            for pool in await self._pools.get():
                release = pool.template if pool.template.startswith("sha256:") else None
                with suppress(SpaceboxError, OSError):
                    async with self.serializer.cache.fetched(release):
                        usable.append(pool)
            await self.serializer.node.set_pools(usable)
