"""Lifecycle calls from any replica: one at a time for each sandbox, and none that is stale."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeVar
from weakref import WeakValueDictionary

from spacebox.model.cluster import Ticket
from spacebox.model.errors import OutageError
from spacebox.model.rules import Grant
from spacebox.model.values import Boot, SandboxSpec, SnapshotInfo
from spacebox.node.local import LocalNode
from spacebox.node.member.depot import Depot
from spacebox.node.member.generations import Generations

T = TypeVar("T")


class Turns:
    def __init__(self, node: LocalNode, depot: Depot, generations: Generations) -> None:
        self.node, self.depot, self.generations = node, depot, generations
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._latest: dict[str, tuple[int, int]] = {}
        self._grants: dict[str, Grant] = {}
        self._granted_at: dict[str, float] = {}
        self._under_way: set[asyncio.Task[object]] = set()

    async def take(self, ticket: Ticket, work: Callable[[], Awaitable[T]]) -> T:
        """It runs to its end even if its caller dies. The caller's successor then repeats it."""

        async def in_turn() -> T:
            sandbox_id, order = ticket.spec.id, (ticket.generation, ticket.position)
            async with self._locks.setdefault(sandbox_id, asyncio.Lock()):
                if order < self._latest.get(sandbox_id, (self.generations.of(sandbox_id), 0)):
                    raise OutageError("the operation was taken over")
                self._latest[sandbox_id] = order
                await self._bring_in(ticket)
                return await work()

        task = asyncio.create_task(in_turn())
        self._under_way.add(task)
        task.add_done_callback(self._note_end)
        return await asyncio.shield(task)

    async def set_network(self, sandbox_id: str, grant: Grant) -> None:
        newest = max(grant, self._grants.get(sandbox_id, grant), key=lambda each: each.as_of)
        self._grants[sandbox_id], self._granted_at[sandbox_id] = newest, time.monotonic()
        await self.node.set_network(sandbox_id, newest)

    async def evict(self, sandbox_id: str, generation: int, since: float) -> None:
        """Unless a later generation has come `since`. One that is coming sends its grant first."""
        async with self._locks.setdefault(sandbox_id, asyncio.Lock()):
            if self.generations.of(sandbox_id) == generation:
                await self.erase(sandbox_id, since)

    async def erase(self, sandbox_id: str, granted_before: float = math.inf) -> None:
        await self.node.delete(sandbox_id)
        self.generations.forget(sandbox_id)
        self._latest.pop(sandbox_id, None)
        if self._granted_at.get(sandbox_id, math.inf) < granted_before:
            del self._grants[sandbox_id], self._granted_at[sandbox_id]

    async def abandon(self) -> None:
        """As a crash would. All of it is repeated, here or elsewhere."""
        for task in self._under_way:
            task.cancel()
        await asyncio.gather(*self._under_way, return_exceptions=True)

    async def _bring_in(self, ticket: Ticket) -> None:
        sandbox_id = ticket.spec.id
        if self.generations.of(sandbox_id) != ticket.generation:
            await self.node.delete(sandbox_id)
            await asyncio.to_thread(self.generations.set, sandbox_id, ticket.generation)
        if ticket.durable_id and await self.node.report(sandbox_id) is None:
            async with self.depot.holding(ticket.durable_id):
                await self.node.receive(replace(ticket.spec, snapshot_id=ticket.durable_id))
        if grant := self._grants.get(sandbox_id):  # Deleting a stale copy takes its grant along.
            await self.node.set_network(sandbox_id, grant)

    def _note_end(self, task: asyncio.Task[object]) -> None:
        self._under_way.remove(task)
        if not task.cancelled():
            task.exception()  # Its caller may be gone.


@dataclass(frozen=True)
class TicketedLifecycle:
    turns: Turns
    ticket: Ticket

    async def create(self, spec: SandboxSpec) -> Boot:
        async def work() -> Boot:
            await self.turns.node.check_room(spec.shape)
            async with self.turns.depot.holding(spec.snapshot_id or spec.release):
                return await self.turns.node.create(spec)

        return await self.turns.take(self.ticket, work)

    async def snapshot(
        self, sandbox_id: str, snapshot_id: str, *, shared: bool, memory: bool
    ) -> SnapshotInfo:
        node, depot = self.turns.node, self.turns.depot

        async def work() -> SnapshotInfo:
            with depot.keeping(snapshot_id):
                taken = await node.snapshot(sandbox_id, snapshot_id, shared=shared, memory=memory)
                try:
                    await depot.publish(snapshot_id)
                except Exception:
                    await node.delete_snapshot(snapshot_id)
                    raise
            return taken

        return await self.turns.take(self.ticket, work)

    async def roll_back(self, sandbox_id: str, snapshot_id: str, *, must_wake: bool) -> None:
        async def work() -> None:
            async with self.turns.depot.holding(snapshot_id):
                await self.turns.node.roll_back(sandbox_id, snapshot_id, must_wake=must_wake)

        await self.turns.take(self.ticket, work)

    async def start(self, sandbox_id: str) -> Boot:
        return await self._plainly(self.turns.node.start)

    async def restore(self, sandbox_id: str) -> Boot:
        return await self._plainly(self.turns.node.restore)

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
        return await self.turns.take(self.ticket, lambda: method(self.ticket.spec.id))
