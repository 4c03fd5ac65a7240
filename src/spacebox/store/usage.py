"""What an organization has now, counted from its rows, so that no counter can drift."""

import sqlalchemy as sa

from spacebox.model.lifecycle import WITHOUT_VM, State
from spacebox.model.values import MIB
from spacebox.store.database import Transaction
from spacebox.store.tables import datasets, sandboxes, snapshots

_HAS_VM = sandboxes.c.state.in_([state for state in State if state not in WITHOUT_VM])


def sandbox_count(tx: Transaction, organization_id: str) -> int:
    own = sandboxes.c.organization_id == organization_id
    return tx.execute(sa.select(sa.func.count()).where(own)).scalar_one()


def vcpu(tx: Transaction, organization_id: str) -> int:
    return _total(tx, organization_id, sandboxes.c.vcpu, _HAS_VM)


def memory_mib(tx: Transaction, organization_id: str) -> int:
    return _total(tx, organization_id, sandboxes.c.memory_mib, _HAS_VM)


def storage_mib(tx: Transaction, organization_id: str) -> int:
    # A snapshot of kind "rest" is its sandbox, which is counted already.
    kept = snapshots.c.kind != "rest", snapshots.c.state != "deleting"
    saved = _total(tx, organization_id, snapshots.c.size_bytes, *kept)
    saved += _total(tx, organization_id, datasets.c.size_bytes)
    return _total(tx, organization_id, sandboxes.c.disk_mib) + (saved + MIB - 1) // MIB


def _total(
    tx: Transaction, organization_id: str, column: sa.Column[int], *where: sa.ColumnElement[bool]
) -> int:
    own = column.table.c.organization_id == organization_id
    # PostgreSQL sums big integers to a decimal.
    return int(tx.scalar(sa.select(sa.func.sum(column)).where(own, *where)) or 0)
