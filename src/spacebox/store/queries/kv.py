"""Short-lived values, by organization and key."""

import time
from typing import Any

import sqlalchemy as sa

from spacebox.store import pruning
from spacebox.store.database import Transaction
from spacebox.store.tables import kv_entries


def put(tx: Transaction, organization_id: str, key: str, value: dict[str, Any]) -> None:
    this = {"organization_id": organization_id, "key": key}
    tx.execute(kv_entries.delete().filter_by(**this))
    tx.execute(kv_entries.insert(), {**this, "value": value, "created_at": time.time()})


def get(tx: Transaction, organization_id: str, key: str) -> dict[str, Any] | None:
    query = sa.select(kv_entries.c.value).filter_by(organization_id=organization_id, key=key)
    value: dict[str, Any] | None = tx.scalar(query)
    return value


def prune(tx: Transaction, before: float) -> int:
    return pruning.delete_batch(tx, kv_entries, kv_entries.c.created_at < before)
