"""Idempotency keys. One is recorded in the same transaction as the effect that it guards."""

import time

import sqlalchemy as sa

from spacebox.model.errors import IdempotencyConflictError
from spacebox.model.operations import IdempotencyKey
from spacebox.store import pruning
from spacebox.store.database import Transaction
from spacebox.store.tables import idempotency_keys

_CANCELLED = "cancelled"
_INSERT = idempotency_keys.insert()
_BY_KEY = sa.select(idempotency_keys).where(idempotency_keys.c.key == sa.bindparam("key"))


def lookup(tx: Transaction, once: IdempotencyKey | None) -> str | None:
    """The id of what this request made the first time."""
    row = tx.execute(_BY_KEY, {"key": once.key}).first() if once else None
    if once is None or row is None:
        return None
    if row.fingerprint == _CANCELLED:
        raise IdempotencyConflictError("the request with this idempotency key was cancelled")
    if row.fingerprint != once.fingerprint:
        raise IdempotencyConflictError("the idempotency key was used for a different request")
    return str(row.result_id)


def record(tx: Transaction, once: IdempotencyKey | None, result_id: str) -> None:
    if once:
        tx.execute(_INSERT, vars(once) | {"result_id": result_id, "created_at": time.time()})


def cancel(tx: Transaction, key: str) -> str | None:
    """The id of what the key made. If it has made nothing, it never will."""
    if (row := tx.execute(_BY_KEY, {"key": key}).first()) is None:
        record(tx, IdempotencyKey(key, _CANCELLED), "")
        return None
    return str(row.result_id) or None


def prune(tx: Transaction, before: float) -> int:
    return pruning.delete_batch(tx, idempotency_keys, idempotency_keys.c.created_at < before)
