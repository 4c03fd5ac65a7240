"""Datasets. The files are a node's."""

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
    tx.execute(datasets.insert(), vars(dataset))


def delete(tx: Transaction, key: str) -> None:
    _delete(tx, datasets.delete().filter_by(key=key))


def delete_draft(tx: Transaction, key: str) -> None:
    _delete(tx, datasets.delete().filter_by(key=key).where(~_IS_READY))


def take_draft(tx: Transaction, key: str) -> bool:
    """Remove its row alone, for the finished dataset's to take its place."""
    return bool(tx.execute(datasets.delete().filter_by(key=key).where(~_IS_READY)).rowcount)


def ready(tx: Transaction, /, organization_id: str, **equal: Any) -> list[Dataset]:
    query = sa.select(datasets).filter_by(organization_id=organization_id, **equal)
    return [Dataset(**row._mapping) for row in tx.execute(query.where(_IS_READY))]


def needed_keys(tx: Transaction) -> set[str]:
    creating = tx.scalars(sa.select(sandboxes.c.datasets).filter_by(state=State.CREATING))
    wanted = {mount["key"] for mounts in creating for mount in mounts or ()}
    return wanted | set(tx.scalars(sa.select(datasets.c.key)))


def prune(tx: Transaction, before: float) -> int:
    """Uploads whose server died."""
    return _delete(tx, pruning.batch_of(datasets, ~_IS_READY, datasets.c.created_at < before))


def _delete(tx: Transaction, statement: sa.Delete) -> int:
    rows = tx.execute(statement.returning(datasets)).all()
    for row in rows:
        deletions.record(tx, row.organization_id, row.key, row.size_bytes)
    return len(rows)
