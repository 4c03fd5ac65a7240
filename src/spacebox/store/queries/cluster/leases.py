"""Leases: names that are held by one holder until they expire."""

from collections.abc import Collection

import sqlalchemy as sa

from spacebox.store import pruning
from spacebox.store.database import Transaction, among, now
from spacebox.store.tables import leases


def acquire(tx: Transaction, name: str, holder: str, seconds: float) -> bool:
    """Acquire or renew a lease. Return False if another holder has it."""
    if holder_of(tx, name) not in (None, holder):
        return False
    grant(tx, [name], holder, seconds)
    return True


def grant(tx: Transaction, names: Collection[str], holder: str, seconds: float) -> None:
    """Give the leases to `holder`, even if another holder has them."""
    row = {"holder": holder, "expires_at": now(tx) + seconds}
    update = leases.update().where(among(tx, leases.c.name, names)).values(row)
    if new := set(names) - set(tx.scalars(update.returning(leases.c.name))):
        tx.execute(leases.insert(), [{"name": name, **row} for name in new])


def holder_of(tx: Transaction, name: str) -> str | None:
    query = sa.select(leases.c.holder).where(leases.c.name == name, leases.c.expires_at > now(tx))
    holder: str | None = tx.scalar(query)
    return holder


def held(tx: Transaction, names: Collection[str]) -> set[str]:
    query = sa.select(leases.c.name).where(
        among(tx, leases.c.name, names), leases.c.expires_at > now(tx)
    )
    return set(tx.scalars(query))


def release_all(tx: Transaction, holder: str) -> None:
    tx.execute(leases.delete().where(leases.c.holder == holder))


def prune(tx: Transaction) -> int:
    return pruning.delete_batch(tx, leases, leases.c.expires_at < now(tx))
