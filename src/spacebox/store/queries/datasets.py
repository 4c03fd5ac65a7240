"""Dataset rows. Nodes hold the files."""

from typing import Any

import sqlalchemy as sa

from spacebox.model.records import Dataset
from spacebox.model.sandbox.lifecycle import State
from spacebox.store import pruning
from spacebox.store.database import Transaction
from spacebox.store.queries import deletions
from spacebox.store.tables import datasets, sandboxes

_IS_READY = datasets.c.size_bytes.is_not(None)


def insert(tx: Transaction, dataset: Dataset) -> None:
    row = {
        "key": dataset.key,
        "organization_id": dataset.organization_id,
        "name": dataset.name,
        "created_at": dataset.created_at,
        "size_bytes": dataset.size_bytes,
    }
    tx.execute(datasets.insert(), row)


def delete(tx: Transaction, key: str) -> None:
    _delete(tx, datasets.delete().filter_by(key=key))


def delete_draft(tx: Transaction, key: str) -> None:
    _delete(tx, datasets.delete().filter_by(key=key).where(~_IS_READY))


def take_draft(tx: Transaction, key: str) -> bool:
    """Remove a draft's row but keep its file, so that the finished dataset can replace it."""
    return bool(tx.execute(datasets.delete().filter_by(key=key).where(~_IS_READY)).rowcount)


def ready(tx: Transaction, /, organization_id: str, **equal: Any) -> list[Dataset]:
    query = sa.select(datasets).filter_by(organization_id=organization_id, **equal)
    return [Dataset(**row._mapping) for row in tx.execute(query.where(_IS_READY))]


def needed_keys(tx: Transaction) -> set[str]:
    creating = tx.scalars(sa.select(sandboxes.c.datasets).filter_by(state=State.CREATING))
    wanted = {mount["key"] for mounts in creating for mount in mounts or ()}
    return wanted | set(tx.scalars(sa.select(datasets.c.key)))


def prune(tx: Transaction, before: float) -> int:
    """Delete drafts whose server died during the upload."""
    return _delete(tx, pruning.batch_of(datasets, ~_IS_READY, datasets.c.created_at < before))


def _delete(tx: Transaction, statement: sa.Delete) -> int:
    rows = tx.execute(statement.returning(datasets)).all()
    for row in rows:
        deletions.record(tx, row.organization_id, row.key, row.size_bytes)
    return len(rows)
