"""Decides where a sandbox runs. `Hosting` is what differs between one host and a cluster."""

from dataclasses import dataclass, replace
from typing import Protocol

from spacebox.config.settings import Settings
from spacebox.control.accounts import quotas
from spacebox.model.cluster import Placement
from spacebox.model.errors import CapacityError
from spacebox.model.network.policy import NetworkPolicy
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.spec import NodeInfo, Shape
from spacebox.store.database import Transaction
from spacebox.store.queries import sandboxes
from spacebox.store.queries.cluster import placements


class Hosting(Protocol):
    def place(
        self, tx: Transaction, sandbox: Sandbox, policy: NetworkPolicy, *, cold: bool = False
    ) -> str | None:
        """Choose a node with room for it, in the transaction that takes that room.

        `cold` says that it may boot from its disk, where its memory can't be restored.
        """

    def check_could_fit(self, shape: Shape) -> None:
        """Raise CapacityError if no amount of waiting would make room for this shape."""

    def is_alive(self, tx: Transaction, server_id: str) -> bool:
        """Whether another server still holds its lease."""

    async def save(self, sandbox_id: str) -> None:
        """Put a sandbox that has no VM where it outlasts its node."""

    async def vacate(self, sandbox_id: str) -> None:
        """If its node is being drained, suspend it there and give it room on another."""


def place_and_insert(
    tx: Transaction, hosting: Hosting, sandbox: Sandbox, policy: NetworkPolicy
) -> None:
    """Store a new sandbox, if its organization and some node have room for it."""
    quotas.check_sandbox(tx, sandbox.organization_id, sandbox.config)
    node_id = hosting.place(tx, replace(sandbox, placement=Placement()), policy)
    sandboxes.insert(tx, replace(sandbox, placement=Placement(node_id)))


def make_room(tx: Transaction, hosting: Hosting, sandbox: Sandbox, *, cold: bool = False) -> None:
    """Reserve room to wake or boot a sandbox, on its own node or another."""
    node_id = hosting.place(tx, sandbox, sandboxes.get_policy(tx, sandbox.id), cold=cold)
    if node_id != sandbox.placement.node_id:
        placements.assign(tx, sandbox.id, node_id)


@dataclass(frozen=True)
class OneHost:
    node: NodeInfo
    settings: Settings

    def place(
        self, tx: Transaction, sandbox: Sandbox, policy: NetworkPolicy, *, cold: bool = False
    ) -> None:
        count, memory_mib = sandboxes.in_use(tx)
        if count >= (most := self.settings.max_sandboxes):
            message = f"the host already has its limit of {most} live sandboxes"
            raise CapacityError(message, resource="sandboxes")
        free = self._largest_mib - memory_mib - count * self.node.vm_overhead_mib
        if (wanted := sandbox.config.shape.memory_mib) > free:
            message = f"the host has {max(free, 0)} MiB left to promise, not {wanted}"
            raise CapacityError(message, resource="memory")

    def check_could_fit(self, shape: Shape) -> None:
        if shape.memory_mib > (largest := max(self._largest_mib, 0)):
            message = f"even the empty host has {largest} MiB to promise, not {shape.memory_mib}"
            raise CapacityError(message, resource="memory", reason="never_fits")

    def is_alive(self, tx: Transaction, server_id: str) -> bool:
        return False

    async def save(self, sandbox_id: str) -> None:
        """A single host has no shared storage."""

    async def vacate(self, sandbox_id: str) -> None:
        """A single host is never drained."""

    @property
    def _largest_mib(self) -> int:
        whole = int(self.node.memory_mib * self.settings.memory_overcommit)
        return whole - self.node.vm_overhead_mib
