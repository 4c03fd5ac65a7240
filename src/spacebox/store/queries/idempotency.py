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


def lookup(tx: Transaction, request: IdempotencyKey | None) -> str | None:
    """Return the id of what this request created, if it was already handled."""
    row = tx.execute(_BY_KEY, {"key": request.key}).first() if request else None
    if request is None or row is None:
        return None
    if row.fingerprint == _CANCELLED:
        raise IdempotencyConflictError("the request with this idempotency key was cancelled")
    if row.fingerprint != request.fingerprint:
        raise IdempotencyConflictError("the idempotency key was used for a different request")
    return str(row.result_id)


def record(tx: Transaction, request: IdempotencyKey | None, result_id: str) -> None:
    if request:
        row = {"key": request.key, "fingerprint": request.fingerprint}
        tx.execute(_INSERT, row | {"result_id": result_id, "created_at": time.time()})


def cancel(tx: Transaction, key: str) -> str | None:
    """Return the id of what the key created. If it created nothing, block it from doing so."""
    if (row := tx.execute(_BY_KEY, {"key": key}).first()) is None:
        record(tx, IdempotencyKey(key, _CANCELLED), "")
        return None
    return str(row.result_id) or None


def prune(tx: Transaction, before: float) -> int:
    return pruning.delete_batch(tx, idempotency_keys, idempotency_keys.c.created_at < before)
