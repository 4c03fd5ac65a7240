"""Lifecycle calls from any replica: one at a time for each sandbox, and none that is stale."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import TypeVar

from structlog.contextvars import bind_contextvars

from spacebox.model.cluster import FencingToken
from spacebox.model.errors import OutageError
from spacebox.model.network.rules import EgressConfig
from spacebox.model.sandbox.spec import BootInfo, SandboxConfig, Shape, SnapshotInfo, VolumeMounts
from spacebox.model.volumes import VolumeRelease
from spacebox.node.cluster import repairs
from spacebox.node.cluster.generations import Generations
from spacebox.node.cluster.storage_cache import StorageCache
from spacebox.node.local import LocalNode

T = TypeVar("T")

_REMEMBERED_SECONDS = 3600


@dataclass
class _History:
    """The newest token seen for a sandbox. It outlives it, so a late call can't revive it."""

    latest: tuple[int, int, int]
    touched: float = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class OperationSerializer:
    def __init__(self, node: LocalNode, cache: StorageCache, generations: Generations) -> None:
        self.node, self.cache, self.generations = node, cache, generations
        self._histories: dict[str, _History] = {}
        self._under_way: set[asyncio.Task[object]] = set()

    async def run(self, token: FencingToken, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` unless `token` is stale. It runs to its end even if its caller dies."""

        async def run_locked() -> T:
            bind_contextvars(sandbox_id=token.sandbox_id)
            async with (history := self._history_of(token.sandbox_id)).lock:
                if token.order < history.latest:
                    raise OutageError("the operation was taken over")
                history.latest = token.order
                await self._ensure_copy(token)
                return await work()

        task = asyncio.create_task(run_locked())
        self._under_way.add(task)
        task.add_done_callback(self._on_done)
        return await asyncio.shield(task)

    async def set_network(self, sandbox_id: str, egress: EgressConfig) -> None:
        self._history_of(sandbox_id)  # So that the config is dropped if the sandbox never comes.
        await self.node.set_network(sandbox_id, egress)

    async def evict(self, sandbox_id: str, generation: int) -> None:
        """Delete this node's copy, unless a later generation has arrived."""
        async with (history := self._history_of(sandbox_id)).lock:
            if self.generations.of(sandbox_id) == generation:
                history.latest = max(history.latest, (generation + 1, 0, 0))
                await self.node.evict(sandbox_id)
                self.generations.forget(sandbox_id)

    async def set_aside(self, sandbox_id: str, generation: int) -> None:
        """A copy that the database does not account for. Its generation binds no later call."""
        async with (history := self._history_of(sandbox_id)).lock:
            if self.generations.of(sandbox_id) == generation:
                await self.node.set_aside(sandbox_id)
                self.generations.forget(sandbox_id)
                history.latest = 0, 0, 0

    async def erase(self, sandbox_id: str) -> None:
        await self.node.delete(sandbox_id)
        self.generations.forget(sandbox_id)

    async def forget_departed(self) -> None:
        here = {report.id for report in await self.node.reports()}
        for sandbox_id in self._histories.keys() - here:
            history = self._histories[sandbox_id]
            if (
                time.monotonic() - history.touched > _REMEMBERED_SECONDS
                and not history.lock.locked()
            ):
                async with history.lock:
                    if not self.generations.has_copy(sandbox_id):
                        await self.erase(sandbox_id)
                    del self._histories[sandbox_id]

    async def abandon(self) -> None:
        """Cancel all running calls. Control repeats each, here or on another node."""
        for task in self._under_way:
            task.cancel()
        await asyncio.gather(*self._under_way, return_exceptions=True)

    async def _ensure_copy(self, token: FencingToken) -> None:
        sandbox_id = token.sandbox_id
        if self.generations.of(sandbox_id) != token.generation:
            # With nothing in storage to take its place, ours may be the only copy.
            await (self.node.evict if token.durable_id else self.node.set_aside)(sandbox_id)
            await asyncio.to_thread(self.generations.set, sandbox_id, token.generation)
        if token.durable_id and await self.node.report(sandbox_id) is None:
            async with self.cache.fetched(token.durable_id):
                await self.node.ensure_created(
                    sandbox_id, replace(token.config, snapshot_id=token.durable_id)
                )

    def _history_of(self, sandbox_id: str) -> _History:
        if sandbox_id not in self._histories:
            self._histories[sandbox_id] = _History((self.generations.of(sandbox_id), 0, 0))
        (history := self._histories[sandbox_id]).touched = time.monotonic()
        return history

    def _on_done(self, task: asyncio.Task[object]) -> None:
        self._under_way.remove(task)
        if not task.cancelled():
            task.exception()  # Its caller may be gone.


@dataclass(frozen=True)
class FencedLifecycle:
    serializer: OperationSerializer
    token: FencingToken

    async def create(
        self, sandbox_id: str, config: SandboxConfig, egress: EgressConfig
    ) -> BootInfo:
        async def work() -> BootInfo:
            await self.serializer.node.check_room(config.shape)
            fresh = [config.release, *(each.key for each in config.datasets)]
            async with AsyncExitStack() as stack:
                for key in [config.snapshot_id] if config.snapshot_id else fresh:
                    await stack.enter_async_context(self.serializer.cache.fetched(key))
                return await self.serializer.node.create(sandbox_id, config, egress)

        return await self.serializer.run(self.token, work)

    async def snapshot(
        self,
        sandbox_id: str,
        snapshot_id: str,
        *,
        shared: bool,
        memory: bool,
        volumes: VolumeMounts,
    ) -> SnapshotInfo:
        node, cache = self.serializer.node, self.serializer.cache

        async def work() -> SnapshotInfo:
            with cache.pinned(snapshot_id):
                taken = await node.snapshot(
                    sandbox_id, snapshot_id, shared=shared, memory=memory, volumes=volumes
                )
                try:
                    await cache.publish(snapshot_id)
                except Exception:
                    await node.delete_snapshot(snapshot_id)
                    raise
            return taken

        return await self.serializer.run(self.token, work)

    async def roll_back(self, sandbox_id: str, snapshot_id: str, *, must_wake: bool) -> None:
        async def work() -> None:
            async with self.serializer.cache.fetched(snapshot_id):
                await self.serializer.node.roll_back(sandbox_id, snapshot_id, must_wake=must_wake)

        await self.serializer.run(self.token, work)

    async def start(self, sandbox_id: str, config: SandboxConfig, egress: EgressConfig) -> BootInfo:
        return await self._call(
            lambda _: repairs.start(self.serializer.node, self.serializer.cache, self.token, egress)
        )

    async def restore(
        self, sandbox_id: str, config: SandboxConfig, egress: EgressConfig
    ) -> BootInfo:
        return await self._call(
            lambda _: repairs.restore(
                self.serializer.node, self.serializer.cache, self.token, egress
            )
        )

    async def suspend(self, sandbox_id: str) -> None:
        await self._call(self.serializer.node.suspend)

    async def pause(self, sandbox_id: str) -> None:
        await self._call(self.serializer.node.pause)

    async def resume(self, sandbox_id: str, config: SandboxConfig) -> None:
        await self._call(lambda each: self.serializer.node.resume(each, config))

    async def resize(self, sandbox_id: str, config: SandboxConfig) -> Shape | None:
        return await self._call(lambda each: self.serializer.node.resize(each, config))

    async def release_volumes(
        self, sandbox_id: str, release: VolumeRelease, *, flush: bool
    ) -> dict[str, int]:
        node = self.serializer.node
        return await self._call(lambda each: node.release_volumes(each, release, flush=flush))

    async def stop(self, sandbox_id: str, *, flush: bool) -> None:
        await self._call(lambda each: self.serializer.node.stop(each, flush=flush))

    async def delete(self, sandbox_id: str) -> None:
        await self._call(self.serializer.erase)

    async def _call(self, method: Callable[[str], Awaitable[T]]) -> T:
        return await self.serializer.run(self.token, lambda: method(self.token.sandbox_id))
