"""Which API keys were given each sandbox's access token, which E2B's SDKs run commands with."""

from collections.abc import Collection

import sqlalchemy as sa

from spacebox.store.database import Transaction, among
from spacebox.store.tables import token_holders

_OF = (
    sa.select(token_holders.c.key_id)
    .where(token_holders.c.sandbox_id == sa.bindparam("sandbox_id"))
    .order_by(token_holders.c.key_id)
)


def of(tx: Transaction, sandbox_id: str) -> list[str]:
    return list(tx.scalars(_OF, {"sandbox_id": sandbox_id}))


def sharing(tx: Transaction, sandbox_id: str) -> list[str]:
    """Return the keys that hold the single token that the first release gave to every key."""
    return list(tx.scalars(_OF.where(token_holders.c.shared), {"sandbox_id": sandbox_id}))


def of_many(tx: Transaction, sandbox_ids: Collection[str]) -> list[tuple[str, str, bool]]:
    query = sa.select(token_holders).where(among(tx, token_holders.c.sandbox_id, sandbox_ids))
    return [(row.sandbox_id, row.key_id, row.shared) for row in tx.execute(query)]


def add(tx: Transaction, sandbox_id: str, key_id: str) -> None:
    row = {"sandbox_id": sandbox_id, "key_id": key_id, "shared": False}
    tx.execute(token_holders.insert(), row)
