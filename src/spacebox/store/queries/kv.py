"""Short-lived notes, by organization and key."""

import time
from typing import Any

import sqlalchemy as sa

from spacebox.store import pruning
from spacebox.store.database import Transaction
from spacebox.store.tables import notes


def put(tx: Transaction, organization_id: str, key: str, value: dict[str, Any]) -> None:
    this = {"organization_id": organization_id, "key": key}
    tx.execute(notes.delete().filter_by(**this))
    tx.execute(notes.insert(), {**this, "value": value, "created_at": time.time()})


def get(tx: Transaction, organization_id: str, key: str) -> dict[str, Any] | None:
    query = sa.select(notes.c.value).filter_by(organization_id=organization_id, key=key)
    value: dict[str, Any] | None = tx.scalar(query)
    return value


def prune(tx: Transaction, before: float) -> int:
    return pruning.delete_batch(tx, notes, notes.c.created_at < before)
