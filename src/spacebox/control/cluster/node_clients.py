"""This replica's connections to the nodes."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from spacebox.config.settings import Settings
from spacebox.model.cluster import NodeRecord
from spacebox.model.errors import OutageError
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.spec import NodeInfo
from spacebox.model.templates import built_in
from spacebox.rpc.client import Peer
from spacebox.rpc.tls import Identity
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import sandboxes
from spacebox.store.queries.cluster import nodes

T = TypeVar("T")


def locate(tx: Transaction, sandbox_id: str) -> tuple[Sandbox | None, NodeRecord | None]:
    sandbox = sandboxes.get(tx, sandbox_id)
    return sandbox, nodes.get(tx, sandbox.placement.node_id) if sandbox else None


class NodeClients:
    def __init__(self, database: Database, settings: Settings, us: Identity, trust: bytes) -> None:
        self.database = database
        self._us, self._trust = us, trust
        self._peers: dict[tuple[str, str], Peer] = {}
        shapes = built_in.default_shapes(settings.default_shape, settings.max_shape)
        # What the best of the nodes can do. Placement has the last word.
        self.info = NodeInfo(
            id="cluster",
            runtime="none",
            accelerator="tcg",
            memory_mib=0,
            vm_overhead_mib=0,
            network_obstacle=None,
            built_in_templates=shapes,
        )

    def peer(self, node: NodeRecord) -> Peer:
        key = node.id, node.profile.address
        if key not in self._peers:
            name = f"the node {node.profile.name}"
            self._peers[key] = Peer(node.id, name, node.profile.address, self._us, self._trust)
        return self._peers[key]

    async def ready(self) -> list[NodeRecord]:
        return await self.database.read(nodes.find, state="ready")

    async def ask_all(self, ask: Callable[[Peer], Awaitable[T]]) -> list[T]:
        """Call every ready node, and leave out those that don't answer."""

        async def attempt(node: NodeRecord) -> list[T]:
            try:
                return [await ask(self.peer(node))]
            except OutageError:
                return []

        answers = await asyncio.gather(*map(attempt, await self.ready()))
        return [each for answer in answers for each in answer]

    async def refresh(self) -> None:
        known, ready = set(self._peers), await self.ready()
        for key in known - {(node.id, node.profile.address) for node in ready}:
            if peer := self._peers.pop(key, None):
                await peer.close()
        if infos := [node.profile.info for node in ready]:
            best = max(infos, key=lambda info: info.hardware_isolation)
            obstacles = [info.network_obstacle for info in infos]
            self.info = replace(
                self.info,
                runtime=best.runtime,
                accelerator=best.accelerator,
                network_obstacle=obstacles[0] if all(obstacles) else None,
            )

    async def close(self) -> None:
        while self._peers:
            await self._peers.popitem()[1].close()
