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
from spacebox.model.sandbox.spec import BootInfo, SandboxConfig, SnapshotInfo
from spacebox.node.cluster import repairs
from spacebox.node.cluster.generations import Generations
from spacebox.node.cluster.storage_cache import StorageCache
from spacebox.node.local import LocalNode

T = TypeVar("T")

_REMEMBERED_SECONDS = 3600


@dataclass
class _Memory:
    """It outlasts a sandbox that has gone, so that a late call can't bring that back."""

    latest: tuple[int, int, int]
    touched: float = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class OperationSerializer:
    def __init__(self, node: LocalNode, cache: StorageCache, generations: Generations) -> None:
        self.node, self.cache, self.generations = node, cache, generations
        self._memories: dict[str, _Memory] = {}
        self._under_way: set[asyncio.Task[object]] = set()

    async def take(self, token: FencingToken, work: Callable[[], Awaitable[T]]) -> T:
        """It runs to its end even if its caller dies. The caller's successor then repeats it."""

        async def in_turn() -> T:
            bind_contextvars(sandbox_id=token.sandbox_id)
            async with (memory := self._recall(token.sandbox_id)).lock:
                if token.order < memory.latest:
                    raise OutageError("the operation was taken over")
                memory.latest = token.order
                await self._bring_in(token)
                return await work()

        task = asyncio.create_task(in_turn())
        self._under_way.add(task)
        task.add_done_callback(self._note_end)
        return await asyncio.shield(task)

    async def set_network(self, sandbox_id: str, egress: EgressConfig) -> None:
        self._recall(sandbox_id)  # So that the config is dropped if the sandbox never comes.
        await self.node.set_network(sandbox_id, egress)

    async def evict(self, sandbox_id: str, generation: int) -> None:
        """Unless a later generation has come."""
        async with (memory := self._recall(sandbox_id)).lock:
            if self.generations.of(sandbox_id) == generation:
                memory.latest = max(memory.latest, (generation + 1, 0, 0))
                await self.node.evict(sandbox_id)
                self.generations.forget(sandbox_id)

    async def set_aside(self, sandbox_id: str, generation: int) -> None:
        """A copy that the database does not account for. Its generation binds no later call."""
        async with (memory := self._recall(sandbox_id)).lock:
            if self.generations.of(sandbox_id) == generation:
                await self.node.set_aside(sandbox_id)
                self.generations.forget(sandbox_id)
                memory.latest = 0, 0, 0

    async def erase(self, sandbox_id: str) -> None:
        await self.node.delete(sandbox_id)
        self.generations.forget(sandbox_id)

    async def forget_the_gone(self) -> None:
        here = {report.id for report in await self.node.reports()}
        for sandbox_id in self._memories.keys() - here:
            memory = self._memories[sandbox_id]
            if time.monotonic() - memory.touched > _REMEMBERED_SECONDS and not memory.lock.locked():
                async with memory.lock:
                    if not self.generations.has_copy(sandbox_id):
                        await self.erase(sandbox_id)
                    del self._memories[sandbox_id]

    async def abandon(self) -> None:
        """As a crash would. All of it is repeated, here or elsewhere."""
        for task in self._under_way:
            task.cancel()
        await asyncio.gather(*self._under_way, return_exceptions=True)

    async def _bring_in(self, token: FencingToken) -> None:
        sandbox_id = token.sandbox_id
        if self.generations.of(sandbox_id) != token.generation:
            # With nothing in storage to take its place, ours may be the only copy.
            await (self.node.evict if token.durable_id else self.node.set_aside)(sandbox_id)
            await asyncio.to_thread(self.generations.set, sandbox_id, token.generation)
        if token.durable_id and await self.node.report(sandbox_id) is None:
            async with self.cache.fetched(token.durable_id):
                await self.node.receive(
                    sandbox_id, replace(token.config, snapshot_id=token.durable_id)
                )

    def _recall(self, sandbox_id: str) -> _Memory:
        if sandbox_id not in self._memories:
            self._memories[sandbox_id] = _Memory((self.generations.of(sandbox_id), 0, 0))
        (memory := self._memories[sandbox_id]).touched = time.monotonic()
        return memory

    def _note_end(self, task: asyncio.Task[object]) -> None:
        self._under_way.remove(task)
        if not task.cancelled():
            task.exception()  # Its caller may be gone.


@dataclass(frozen=True)
class FencedLifecycle:
    turns: OperationSerializer
    token: FencingToken

    async def create(
        self, sandbox_id: str, config: SandboxConfig, egress: EgressConfig
    ) -> BootInfo:
        async def work() -> BootInfo:
            await self.turns.node.check_room(config.shape)
            fresh = [config.release, *(each.key for each in config.datasets)]
            async with AsyncExitStack() as stack:
                for key in [config.snapshot_id] if config.snapshot_id else fresh:
                    await stack.enter_async_context(self.turns.cache.fetched(key))
                return await self.turns.node.create(sandbox_id, config, egress)

        return await self.turns.take(self.token, work)

    async def snapshot(
        self, sandbox_id: str, snapshot_id: str, *, shared: bool, memory: bool
    ) -> SnapshotInfo:
        node, cache = self.turns.node, self.turns.cache

        async def work() -> SnapshotInfo:
            with cache.pinned(snapshot_id):
                taken = await node.snapshot(sandbox_id, snapshot_id, shared=shared, memory=memory)
                try:
                    await cache.publish(snapshot_id)
                except Exception:
                    await node.delete_snapshot(snapshot_id)
                    raise
            return taken

        return await self.turns.take(self.token, work)

    async def roll_back(self, sandbox_id: str, snapshot_id: str, *, must_wake: bool) -> None:
        async def work() -> None:
            async with self.turns.cache.fetched(snapshot_id):
                await self.turns.node.roll_back(sandbox_id, snapshot_id, must_wake=must_wake)

        await self.turns.take(self.token, work)

    async def start(self, sandbox_id: str, egress: EgressConfig) -> BootInfo:
        return await self._plainly(
            lambda _: repairs.start(self.turns.node, self.turns.cache, self.token, egress)
        )

    async def restore(self, sandbox_id: str, egress: EgressConfig) -> BootInfo:
        return await self._plainly(
            lambda _: repairs.restore(self.turns.node, self.turns.cache, self.token, egress)
        )

    async def suspend(self, sandbox_id: str) -> None:
        await self._plainly(self.turns.node.suspend)

    async def pause(self, sandbox_id: str) -> None:
        await self._plainly(self.turns.node.pause)

    async def resume(self, sandbox_id: str) -> None:
        await self._plainly(self.turns.node.resume)

    async def stop(self, sandbox_id: str, *, flush: bool) -> None:
        await self._plainly(lambda each: self.turns.node.stop(each, flush=flush))

    async def delete(self, sandbox_id: str) -> None:
        await self._plainly(self.turns.erase)

    async def _plainly(self, method: Callable[[str], Awaitable[T]]) -> T:
        return await self.turns.take(self.token, lambda: method(self.token.sandbox_id))
