"""A cluster's nodes, for its operator."""

import attrs

from spacebox.control.accounts.audit import record_for_operator
from spacebox.control.operations.notifier import Notifier
from spacebox.model.cluster import NodeRecord
from spacebox.model.errors import ConflictError, NotFoundError
from spacebox.store.database import Database, Transaction
from spacebox.store.queries.cluster import nodes, placements

# Announced when a node joins, is lost or is to be drained.
NODES = "nodes"


@attrs.frozen(kw_only=True)
class Nodes:
    _database: Database
    _notifier: Notifier

    async def all(self) -> list[NodeRecord]:
        return await self._database.read(nodes.find)

    async def get(self, name: str) -> tuple[NodeRecord, int]:
        """Return a node, and how many sandboxes it holds in any state."""
        return await self._database.read(_with_count, name)

    async def set_draining(self, name: str, draining: bool) -> None:
        def change(tx: Transaction) -> None:
            node = _find(tx, name)
            nodes.change(tx, node.id, drain="operator" if draining else None)
            action = "node.drain" if draining else "node.resume"
            record_for_operator(tx, action, node.id, name=node.profile.name)

        await self._database.write(change)
        self._notifier.announce(NODES)

    async def remove(self, name: str) -> None:
        """Remove a node. Its failed sandboxes can then never be recovered."""

        def forget(tx: Transaction) -> None:
            if (node := _find(tx, name)).state != "lost":
                raise ConflictError("the node still holds its lease; drain it and stop it first")
            for each in placements.on_node(tx, node.id):
                placements.assign(tx, each.id, None)
            nodes.delete(tx, node.id)
            record_for_operator(tx, "node.remove", node.id, name=node.profile.name)

        await self._database.write(forget)


def _with_count(tx: Transaction, name: str) -> tuple[NodeRecord, int]:
    return (node := _find(tx, name)), len(placements.on_node(tx, node.id))


def _find(tx: Transaction, name: str) -> NodeRecord:
    """Find a node by id or by name. A machine that was wiped is a new node under its old name."""
    found = nodes.find(tx, id=name) or nodes.find(tx, name=name)
    if not found:
        raise NotFoundError(f"there is no node {name}", resource="node")
    if len(found) > 1 and len(found := [n for n in found if n.state == "ready"]) != 1:
        raise ConflictError(f"several nodes are named {name}; give an id")
    return found[0]
