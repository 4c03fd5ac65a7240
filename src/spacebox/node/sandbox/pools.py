"""Warm pools: instances that are restored, warmed up and paused, for creates to take."""

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from spacebox.config.settings import Settings
from spacebox.guest.net import trust_paths
from spacebox.host import memory
from spacebox.host.checksums.verify import Checksums
from spacebox.host.disk import space
from spacebox.model.errors import ForbiddenError, NotFoundError, UnavailableError
from spacebox.model.ids import new_id
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.spec import PoolSpec, Shape
from spacebox.node import metrics
from spacebox.node.agent import connect
from spacebox.node.agent.client import Agent
from spacebox.node.agent.processes import GuestProcesses
from spacebox.node.host_assets import HostAssets
from spacebox.node.network import trust
from spacebox.node.network.manager import Network, Sockets
from spacebox.node.sandbox import provision, recovery
from spacebox.node.storage import drives
from spacebox.runtime.base import Instance
from spacebox.util.redaction import loggable
from spacebox.util.tasks import background_task

log = structlog.get_logger()

_TICK_SECONDS = 0.25
_RETRY_SECONDS = 30
_DEMAND_SECONDS = 60
_SPARE_MEMORY_MIB = 512
_WARM_UP_RUNS = 3


@dataclass(frozen=True)
class WarmInstance:
    """A paused instance that has served nobody."""

    instance: Instance
    agent: Agent
    # The gateway gets these at the create. Until then, nothing accepts a connection on them.
    sockets: Sockets
    checksums: Checksums

    async def destroy(self) -> None:
        self.sockets.close()
        await self.agent.link.close(UnavailableError("the VM is gone"))
        await recovery.erase(self.instance.directory)


@dataclass
class _Pool:
    spec: PoolSpec
    ready: deque[WarmInstance] = field(default_factory=deque)
    warming: int = 0
    # The times of its latest requests, which measure the demand.
    asked: deque[float] = field(default_factory=lambda: deque(maxlen=1024))
    retry_at: float = 0.0

    @property
    def wanted(self) -> int:
        demand = sum(when > time.monotonic() - _DEMAND_SECONDS for when in self.asked)
        return min(max(self.spec.least, demand), self.spec.most)


class Pools:
    def __init__(
        self,
        directory: Path,
        host: HostAssets,
        settings: Settings,
        network: Network,
        roots: trust.Roots,
    ) -> None:
        self._directory = directory
        self._host = host
        self._settings = settings
        self._network = network
        self._roots = roots
        self._pools: dict[tuple[str, Shape], _Pool] = {}
        self._surplus: list[WarmInstance] = []
        self._launching = 0
        self._launched_at = 0.0
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Pooled instances hold no user's data, so they are not kept across a restart."""
        metrics.count_pool_request(None)
        await sweep(self._directory)
        self._directory.mkdir(mode=0o700, exist_ok=True)
        try:
            async with background_task(self._refill()):
                yield
        finally:
            self.configure([])
            await self._drop_surplus()
            await sweep(self._directory)

    def configure(self, specs: list[PoolSpec]) -> None:
        before, self._pools = self._pools, {}
        for spec in specs:
            pool = self._pools[spec.key] = before.pop(spec.key, _Pool(spec))
            pool.spec = spec
        self._surplus += [warm for pool in before.values() for warm in pool.ready]
        self._changed.set()

    def ready(self) -> list[tuple[PoolSpec, int]]:
        return [(pool.spec, len(pool.ready)) for pool in self._pools.values()]

    def take(self, template: str, shape: Shape) -> WarmInstance | None:
        if (pool := self._pools.get((template, shape))) is None:
            metrics.count_pool_request("no_pool")
            return None
        metrics.count_pool_request("hit" if pool.ready else "miss")
        pool.asked.append(time.monotonic())
        self._changed.set()
        return pool.ready.popleft() if pool.ready else None

    @contextmanager
    def refill_paused(self) -> Iterator[None]:
        """Warm no new instance while a user waits for one."""
        self._launching += 1
        try:
            yield
        finally:
            self._launching -= 1
            self._launched_at = time.monotonic()

    async def _refill(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._changed.clear()
                for pool in list(self._pools.values()):
                    while len(pool.ready) > pool.wanted:
                        self._surplus.append(pool.ready.pop())
                    lacking = pool.wanted - len(pool.ready) - pool.warming
                    room = min(pool.spec.warming_at_once - pool.warming, pool.spec.per_tick)
                    for _ in range(min(lacking, room) if self._may_warm(pool) else 0):
                        pool.warming += 1
                        tasks.create_task(self._warm(pool))
                await self._drop_surplus()
                if all(
                    len(pool.ready) == pool.wanted == pool.spec.least
                    for pool in self._pools.values()
                ):
                    await self._changed.wait()
                await asyncio.sleep(_TICK_SECONDS)

    def _may_warm(self, pool: _Pool) -> bool:
        now = time.monotonic()
        return (
            not self._launching
            and now > max(self._launched_at + _TICK_SECONDS, pool.retry_at)
            and _has_a_free_cpu()
            and memory.available_mib() > pool.spec.shape.memory_mib + _SPARE_MEMORY_MIB
            and not space.is_low(self._directory)
        )

    async def _warm(self, pool: _Pool) -> None:
        place = self._directory / new_id("warm")
        try:
            warm = await self._start(place, pool.spec.template, pool.spec.shape)
            (pool.ready if self._pools.get(pool.spec.key) is pool else self._surplus).append(warm)
        except Exception as error:
            log.warning(
                "a warm pool could not be refilled",
                template=pool.spec.template,
                why=loggable(error),
            )
            pool.retry_at = time.monotonic() + _RETRY_SECONDS
            with suppress(OSError):
                await recovery.erase(place)
        finally:
            pool.warming -= 1
            self._changed.set()

    async def _start(self, directory: Path, template: str, shape: Shape) -> WarmInstance:
        """Do a create's work a few times, so that the real one finds it all cached."""
        host, settings = self._host, self._settings
        spec = drives.instance_spec(directory, shape)
        checksums = await host.built_ins.ensure_image(template)
        manifest = host.assets.manifest(template)
        instance, checksums = await provision.start_from_base(host, spec, template, {}, checksums)
        seconds = settings.agent_timeout_seconds
        async with connect.first_connection(instance, settings, seconds) as agent:
            processes = GuestProcesses(agent, manifest.user, trust_paths.ENVIRONMENT | manifest.env)
            for name in (new_id("warm") for _ in range(_WARM_UP_RUNS)):
                agent.set_identity(name, settings, self._roots.for_guest(directory))
                with suppress(NotFoundError, ForbiddenError):
                    await processes.run(name, Command(["sh", "-c", "echo"], timeout=60))
            await agent.prepare_for_snapshot()
            await instance.pause()
            agent.link.paused = True
            sockets = await self._network.prepare(instance.network_namespace)
            return WarmInstance(instance, agent, sockets, checksums)

    async def _drop_surplus(self) -> None:
        while self._surplus:
            with suppress(OSError):  # The next sweep tries again.
                await self._surplus.pop().destroy()


def _has_a_free_cpu() -> bool:
    runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return runnable <= (os.cpu_count() or 1)  # We are one of them.


async def sweep(directory: Path) -> None:
    for place in directory.glob("*"):
        await recovery.erase(place)
