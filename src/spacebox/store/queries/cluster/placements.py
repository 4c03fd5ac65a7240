"""Which node holds each sandbox of a cluster, and which snapshot it would be recovered from."""

from collections.abc import Collection
from typing import Any, NamedTuple

import sqlalchemy as sa

from spacebox.model.sandbox.lifecycle import Action, State
from spacebox.model.sandbox.lifetime import HaltedBy
from spacebox.store.database import Transaction, among
from spacebox.store.queries import snapshots
from spacebox.store.queries.cluster import nodes
from spacebox.store.tables import audit_events, operations, sandboxes

_IS_BUSY = (
    sa.exists()
    .where(operations.c.sandbox_id == sandboxes.c.id, operations.c.completed_at.is_(None))
    .label("busy")
)


class PlacedSandbox(NamedTuple):
    id: str
    organization_id: str
    state: State
    generation: int
    fully_saved: bool
    halted_by: HaltedBy | None
    # Whether it has an unfinished operation.
    busy: bool


def change(tx: Transaction, /, sandbox_id: str, **changes: Any) -> None:
    tx.execute(sandboxes.update().filter_by(id=sandbox_id), changes)


def assign(tx: Transaction, sandbox_id: str, node_id: str | None) -> None:
    """Assign the sandbox to a node, or to none. Every existing copy on a node becomes stale."""
    before = tx.scalar(sa.select(sandboxes.c.node_id).filter_by(id=sandbox_id))
    update = sandboxes.update().filter_by(id=sandbox_id)
    tx.execute(update.values(node_id=node_id, generation=sandboxes.c.generation + 1))
    for each in (before, node_id):
        nodes.recount(tx, each)


def set_durable(tx: Transaction, sandbox_id: str, snapshot_id: str, *, fully_saved: bool) -> None:
    change(tx, sandbox_id, durable_id=snapshot_id, fully_saved=fully_saved)
    snapshots.expire_automatic_saves(tx, sandbox_id, but=snapshot_id)


def on_node(tx: Transaction, node_id: str) -> list[PlacedSandbox]:
    return _placed(tx, sandboxes.c.node_id == node_id)


def generations(tx: Transaction, sandbox_ids: Collection[str]) -> dict[str, int]:
    query = sa.select(sandboxes.c.id, sandboxes.c.generation)
    rows = tx.execute(query.where(among(tx, sandboxes.c.id, sandbox_ids)))
    return {row.id: row.generation for row in rows}


def recovered_with_loss(tx: Transaction, sandbox_ids: Collection[str]) -> set[str]:
    """Return the sandboxes that were recovered from a snapshot, and lost their later work."""
    query = sa.select(sandboxes.c.id).where(sandboxes.c.recovered_from.is_not(None))
    return set(tx.scalars(query.where(among(tx, sandboxes.c.id, sandbox_ids))))


def asked_to_delete(tx: Transaction, sandbox_ids: Collection[str]) -> set[str]:
    """Return the sandboxes with a delete in their operations or in the longer-lived audit trail."""
    asked = sa.select(operations.c.sandbox_id).filter_by(action=Action.DELETE)
    audited = sa.select(audit_events.c.sandbox_id).filter_by(action=f"sandbox.{Action.DELETE}")
    return {
        *tx.scalars(asked.where(among(tx, operations.c.sandbox_id, sandbox_ids))),
        *tx.scalars(audited.where(among(tx, audit_events.c.sandbox_id, sandbox_ids))),
    }


def displaced(tx: Transaction) -> list[PlacedSandbox]:
    return _placed(tx, sandboxes.c.displaced == sa.true())


def _placed(tx: Transaction, which: Any) -> list[PlacedSandbox]:
    columns = (sandboxes.c[name] for name in PlacedSandbox._fields[:-1])
    rows = tx.execute(sa.select(*columns, _IS_BUSY).where(which).order_by(sandboxes.c.id))
    return [PlacedSandbox._make(row)._replace(state=State(row.state)) for row in rows]
